"""Each check finds a fault that is planted in a worker."""

import pytest
import torch
import triton
import triton.language as tl

from engine.parallel.group import Group
from engine.runner import runner
from tests.fake_cuda import test_steps as checks
from tests.fake_cuda.cases import LLAMA, Case
from tests.fake_cuda.driver import fake_gpu
from tests.fake_cuda.gpu import H100
from tests.fake_cuda.steps import alone, overlapped, prompt, streams
from tests.fake_cuda.worker import serve

SMALL = Case(
    "planted", H100, LLAMA | {"num_hidden_layers": 1}, {"max_running_requests": 2, "chunked_prefill_size": 16}
)


@triton.jit
def copy(source, target, count, BLOCK: tl.constexpr):
    for first in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < count), at < count)


@triton.jit
def normalize(items, BLOCK: tl.constexpr):
    at = items + tl.arange(0, BLOCK)
    values = tl.load(at)
    tl.store(at, values / tl.sum(values))


@triton.jit
def square(items, BLOCK: tl.constexpr):
    at = items + tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)))


@pytest.fixture
def planting(monkeypatch):
    """Serves a worker in which one function does one more thing with its result."""

    def served(fault, owner=Group, name="embed"):
        original = getattr(owner, name)

        def faulty(*args):
            fault(result := original(*args))
            return result

        monkeypatch.setattr(owner, name, faulty)
        return serve(SMALL, {"streams": overlapped(streams([40])), "prompt": alone([prompt(3000)])})

    return served


def test_a_host_tensor_given_to_a_kernel(planting):
    record = planting(lambda x: copy[(1,)](torch.zeros(64), x, 64, BLOCK=64))
    with pytest.raises(AssertionError, match=r"a host tensor as source of copy, at .*test_planted"):
        checks.test_placement_and_the_rules_of_capture(record)


def test_a_sync_in_the_model(planting):
    record = planting(lambda x: x.max().item())
    with pytest.raises(AssertionError, match="sync in a capture"):
        checks.test_placement_and_the_rules_of_capture(record)


def test_a_sync_in_sampling(planting):
    record = planting(lambda drawn: drawn.tokens.tolist(), runner, "choose")
    with pytest.raises(AssertionError):
        checks.test_a_decode_step_queues_the_next_before_it_waits(record, "streams")
    with pytest.raises(AssertionError, match="a copy that blocks"):
        checks.test_a_step_waits_only_once(record)


def test_a_starved_grid(planting):
    def large_copy(x):
        items = x.new_empty(1 << 22)
        copy[(32,)](items, torch.empty_like(items), len(items), BLOCK=1024)

    record = planting(large_copy)
    with pytest.raises(AssertionError, match=r"launch copy at .* 32 programs"):
        checks.test_grids_fill_the_card(record)


def test_a_variant_for_each_size_of_step(planting):
    record = planting(lambda x: copy[(1,)](x, x, 64, BLOCK=triton.next_power_of_2(len(x))))
    with pytest.raises(AssertionError, match=r"copy.*BLOCK=4096"):
        checks.test_no_step_waits_for_the_compiler(record)


@pytest.mark.parametrize(("rows", "instruction"), [(32, "mma.sync"), (64, "wgmma.mma_async")])
def test_a_product_and_its_instruction_are_recognized(compiler, rows, instruction):
    with fake_gpu(H100) as gpu:
        square[(1,)](torch.empty(rows, rows, dtype=torch.bfloat16, device="cuda"), BLOCK=rows)
    (binary,) = compiler.binaries([gpu.events[0].variant])
    assert (binary.narrow_products, binary.instructions) == ([rows], {instruction})


def test_a_spill(compiler):
    with fake_gpu(H100) as gpu:
        normalize[(1,)](torch.empty(1 << 15, device="cuda"), BLOCK=1 << 14, num_warps=1)
    (binary,) = compiler.binaries([gpu.events[0].variant])
    assert binary.spilled_bytes


IN_A_CAPTURE = {
    "a mask": (lambda x: x[x > 0], "sync in a capture: aten::nonzero"),
    "a list of indices": (lambda x: x[[1, 2]], "upload in a capture: copy"),
    "a new tensor": (lambda x: torch.tensor([1.0], device=x.device), "upload in a capture: copy"),
    "a truth": (lambda x: bool(x.any()), "sync in a capture: aten::_local_scalar_dense"),
    "a download": (lambda x: x.to("cpu", non_blocking=True), "download in a capture: copy"),
    "a first launch": (lambda x: copy[(1,)](x, x, 4, BLOCK=4), "compile in a capture: copy"),
    "a stride": (lambda x: copy[(1,)](x[::2], x, 4, BLOCK=4), "source of copy is not contiguous"),
}


@pytest.mark.parametrize("name", IN_A_CAPTURE)
def test_what_a_capture_forbids(name):
    act, fault = IN_A_CAPTURE[name]
    with fake_gpu(H100) as gpu, torch.inference_mode():
        x = torch.zeros(8, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            act(x)
    assert any(each.startswith(fault) for each in gpu.faults)


def test_a_host_tensor_in_one_of_torchs_operations():
    with fake_gpu(H100) as gpu, pytest.raises(RuntimeError, match="different devices"):
        torch.zeros(8, device="cuda") + torch.zeros(8)
    assert gpu.faults.pop().startswith("a host tensor in aten.add")


def test_a_tensor_on_another_ranks_gpu():
    with fake_gpu(H100) as gpu:
        torch.cuda.set_device(torch.device("cuda", 1))
        torch.zeros(8, device="cuda")
        assert not gpu.faults
        torch.zeros(8, device="cuda:0")
    assert gpu.faults.pop().startswith("a rank of cuda:1 allocates on cuda:0")


def test_a_graph_that_outlives_its_input():
    with fake_gpu(H100) as gpu:
        graph, x = torch.cuda.CUDAGraph(), torch.zeros(8, device="cuda")
        with torch.cuda.graph(graph):
            (x + 1).neg_()
        graph.replay()
        assert not gpu.faults
        del x
        graph.replay()
    assert "has been freed" in gpu.faults.pop()


def test_a_download_that_is_read_too_soon():
    with fake_gpu(H100) as gpu:
        x, stream = torch.zeros(8, device="cuda"), torch.cuda.current_stream()
        first, done, second = (
            x.to("cpu", non_blocking=True),
            stream.record_event(),
            x.to("cpu", non_blocking=True),
        )
        done.synchronize()
        first.tolist()
        assert not gpu.faults
        second.tolist()
    assert "may not have filled" in gpu.faults.pop()
