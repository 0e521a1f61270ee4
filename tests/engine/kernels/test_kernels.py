"""Each kernel set against plain torch. The Triton cases run in the interpreter, and on a GPU if marked."""

import random
from array import array
from typing import NamedTuple

import pytest
import torch

from engine.kernels import cpu
from engine.kernels.matrix import FP8, Matrix
from engine.kernels.reference import TorchKernels
from engine.kernels.triton import kernel_set
from engine.models.layers.rope import rotation
from engine.runner.batches import batch_of
from engine.scheduler.step import Kind, Span
from tests.support import interpreter

ORACLE = TorchKernels()
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
TOLERANCE = {F32: 2e-5, BF16: 2e-2, F16: 3e-3}
CPU_CASES = [(name, dtype) for name in cpu.usable_instruction_sets() for dtype in (F32, BF16)]
GPU_CASES = [pytest.param(("cuda", dtype), marks=pytest.mark.gpu) for dtype in (F32, BF16, F16)]
NATIVE = [*CPU_CASES, *GPU_CASES]
# The interpreter cannot multiply bfloat16 matrices. It is slow, so costly tests give it fewer cases.
INTERPRETED_32, INTERPRETED_16 = ("interpreter", F32), ("interpreter", F16)


class Subject:
    def __init__(self, name, dtype):
        self.dtype, self.device = dtype, torch.device("cuda" if name == "cuda" else "cpu")
        if name in ("cuda", "interpreter"):
            self.kernels = kernel_set.TritonKernels()
        else:
            self.kernels = cpu.CpuKernels(name, dtype, threads=2)
        torch.manual_seed(0)

    def randn(self, *shape):
        return torch.randn(*shape).to(self.device, self.dtype)

    def matrix(self, shape, kind=None):
        """`kind` is int8, fp8, or the width of the groups that have a scale each."""
        *stack, outputs, inputs = shape
        if stack:
            return Matrix.stacked(stack[0], lambda _: self.matrix((outputs, inputs), kind))
        weight = Matrix(self.randn(outputs, inputs) / inputs**0.5)
        if kind is None:
            return weight
        weight = weight.quantized(torch.int8 if kind == "int8" else FP8)
        if isinstance(kind, str):
            return weight
        factors = torch.rand(outputs, -(-inputs // kind)).to(self.device) + 0.5
        return Matrix(weight.values, weight.scales * factors, kind)

    def check(self, ours, expected, tolerance=None):
        tolerance = tolerance or TOLERANCE[self.dtype]
        torch.testing.assert_close(
            ours.float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True
        )


def case_id(case):
    return f"{case[0]}-{str(case[1]).removeprefix('torch.')}"


def only_on(*cases):
    return pytest.mark.parametrize("subject", cases, indirect=True, ids=case_id)


@pytest.fixture(params=[*NATIVE, INTERPRETED_32, INTERPRETED_16], ids=case_id)
def subject(request, monkeypatch):
    if request.param[0] == "interpreter":
        interpreter.prepare(monkeypatch)
    return Subject(*request.param)


@pytest.fixture(params=CPU_CASES, ids=case_id)
def on_cpu(request):
    return Subject(*request.param)


def test_the_cpu_kernels_were_built_for_this_processor():
    wanted = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
    assert wanted in cpu.usable_instruction_sets()


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 16, 131, 400])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2), (70, 38), (192, 576)])
def test_linear(on_cpu, rows, outputs, inputs):
    x, weight = on_cpu.randn(rows, inputs), on_cpu.randn(outputs, inputs) / inputs**0.5
    packed, expected = on_cpu.kernels.pack(Matrix(weight)), x.double() @ weight.double().T
    wide = on_cpu.kernels.linear(x, packed, F32)
    on_cpu.check(wide, expected, TOLERANCE[F32])
    assert torch.equal(on_cpu.kernels.linear(x, packed, on_cpu.dtype), wide.to(on_cpu.dtype))


@only_on(*NATIVE, INTERPRETED_16)
@pytest.mark.parametrize("kind", [None, "int8", "fp8", 128, 32, 6])
@pytest.mark.parametrize(("rows", "shape"), [(1, (70, 300)), (139, (130, 198)), (5, (3, 20, 38))])
def test_linear_in_8_bits_and_with_a_matrix_for_each_head(subject, rows, shape, kind):
    weight = subject.matrix(shape, kind)
    heads = weight.dense(F32).view(-1, *shape[-2:])
    x = subject.randn(rows, len(heads) * shape[-1])
    expected = (x.float().view(rows, len(heads), 1, -1) * heads).sum(3).flatten(1)
    subject.check(subject.kernels.linear(x, subject.kernels.pack(weight), subject.dtype), expected)
    subject.check(ORACLE.linear(x, weight, subject.dtype), expected)


@only_on(*NATIVE, INTERPRETED_16)
@pytest.mark.parametrize(
    ("tokens", "experts", "count", "kind"),
    [(1, 12, 3, None), (9, 5, 2, "int8"), (7, 3, 1, 32), (140, 3, 2, "fp8")],
)
def test_experts(subject, monkeypatch, tokens, experts, count, kind):
    monkeypatch.setattr(kernel_set, "ROW_BLOCK", 64)  # so that few rows fill several
    gate_up, down = subject.matrix((experts, 2 * 42, 70), kind), subject.matrix((experts, 70, 42), kind)
    x, shares = subject.randn(tokens, 70), torch.rand(tokens, count).to(subject.device)
    chosen = (
        (torch.rand(tokens, experts) * torch.arange(1, experts + 1)).topk(count).indices.to(subject.device)
    )
    ours = subject.kernels.experts(x, *map(subject.kernels.pack, (gate_up, down)), chosen, shares)
    wide = (Matrix(each.dense(F32)) for each in (gate_up, down))
    subject.check(ours, ORACLE.experts(x.float(), *wide, chosen, shares))


@pytest.mark.parametrize("kind", [None, "int8"])
def test_embedding_reads_the_packed_weight(subject, kind):
    weight = subject.matrix((131, 38), kind)
    tokens = torch.tensor([0, 130, 64, 63, 0], dtype=torch.int32, device=subject.device)
    ours = subject.kernels.embed(tokens, subject.kernels.pack(weight), subject.dtype)
    assert torch.equal(ours, weight.dense(subject.dtype)[tokens])


@pytest.mark.parametrize(("heads", "dim", "width"), [(1, 40, 48), (11, 128, 1600), (3, 10, 30)])
def test_norm_heads(subject, heads, dim, width):
    x, weight = subject.randn(3, width), subject.randn(heads, dim)
    expected = x.clone()
    ORACLE.norm_heads(expected, weight, 0.1)
    subject.kernels.norm_heads(x, weight, 0.1)
    subject.check(x, expected)


@pytest.mark.parametrize(("rows", "width"), [(1, 2), (3, 38), (40, 576)])
@pytest.mark.parametrize("add", [False, True])
def test_add_norm(subject, rows, width, add):
    x, residual, weight = subject.randn(rows, width), subject.randn(rows, width), subject.randn(width)
    x, summed = x if add else None, residual.clone()
    expected = ORACLE.add_norm(x, summed, weight, 0.1)
    subject.check(subject.kernels.add_norm(x, residual, weight, 0.1), expected)
    assert torch.equal(residual, summed)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("rows", "width"), [(1, 2), (3, 38), (20, 1536)])
def test_silu_mul(subject, rows, width):
    gate_up = subject.randn(rows, 2 * width) * 4
    gate_up[0, :2] = torch.tensor([-1000.0, 1000.0])
    subject.check(subject.kernels.silu_mul(gate_up), ORACLE.silu_mul(gate_up.float()))


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    page_size: int
    window: int = 0
    tail: int = 0  # the rotated end of a latent
    fp8: bool = False


def scene(subject, shape, sequences, first_page=0):
    """A batch of (cached, new) sequences on shuffled pages. Slots that hold no token are NaN."""
    heads, kv_heads, dim, page_size, *_ = shape
    planes, counts = 1 if shape.tail else 2, [-(-(cached + new) // page_size) for cached, new in sequences]
    free = random.Random(0).sample(range(sum(counts) + 2), sum(counts))
    pool = subject.randn(sum(counts) + 2, kv_heads, 2, planes, page_size, dim).fill_(float("nan"))
    spans = []
    for (cached, new), count in zip(sequences, counts, strict=True):
        pages, free = free[:count], free[count:]
        for index, start in enumerate(range(0, cached, page_size)):
            used = min(page_size, cached - start)
            pool[pages[index], :, :, :, :used] = subject.randn(kv_heads, 2, planes, used, dim)
        spans.append(Span(Kind.CHUNK, [0] * new, cached, array("i", [first_page + page for page in pages])))
    batch = batch_of(spans, page_size, subject.device)
    angles = rotation(batch.positions, torch.rand((shape.tail or dim) // 2).to(subject.device))
    if shape.fp8:  # factors of 0 and 1 are exact, so no key rounds the other way
        pool, angles = pool.to(FP8), angles.round()
    return subject.randn(len(batch.tokens), (heads + planes * kv_heads) * dim), angles, pool, batch


SHAPES = {
    "smollm": Shape(9, 3, 64, 16),
    "llama": Shape(4, 1, 128, 32),
    "ragged": Shape(2, 2, 10, 5),
    "wide-group": Shape(20, 1, 80, 1),
    "window": Shape(2, 1, 32, 16, window=37),
    "fp8": Shape(2, 2, 42, 16, window=150, fp8=True),
    "latent": Shape(2, 1, 50, 5, tail=10),
}
STEPS = {
    "decode": [(0, 1), (15, 1), (16, 1), (200, 1)],
    "prefill": [(0, 150), (0, 2)],
    "mixed": [(70, 1), (63, 66), (5, 1), (128, 3)],
}


def check_attention(subject, shape, step):
    qkv, angles, pool, batch = scene(subject, shape, step)
    expected_pool, rest = pool.clone(), (1, batch, 0.9 * shape.dim**-0.5, shape.window)
    expected = ORACLE.attention(qkv.clone(), angles, expected_pool, *rest)
    assert not expected.isnan().any()
    subject.check(subject.kernels.attention(qkv, angles, pool, *rest), expected)
    subject.check(pool, expected_pool)


@only_on(*NATIVE)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("step", STEPS)
def test_attention(subject, shape, step):
    check_attention(subject, SHAPES[shape], STEPS[step])


@only_on(INTERPRETED_32)
@pytest.mark.parametrize("shape", SHAPES)
def test_interpreted_attention_in_small_blocks(subject, shape):
    """In float32 a block has 32 rows and 16 keys, so a few tokens cross both edges."""
    heads, kv_heads, *_, window, _, _ = SHAPES[shape]
    chunk = min(17, 32 // (heads // kv_heads) + 1)
    step = [(0, 1), (window + 32, 1), (window + 15, chunk), (5, 1), (0, 2)]
    check_attention(subject, SHAPES[shape], step)


@only_on(INTERPRETED_16)
@pytest.mark.parametrize(
    ("shape", "step"),
    [
        (SHAPES["llama"], [(70, 1), (63, 33)]),
        (Shape(2, 1, 32, 16, window=37), [(0, 66)]),
        (SHAPES["fp8"], [(220, 1), (220, 3)]),
        (SHAPES["latent"], [(70, 1), (63, 3)]),
    ],
    ids=["llama", "window", "fp8", "latent"],
)
def test_interpreted_attention_in_large_blocks(subject, shape, step):
    check_attention(subject, shape, step)


@only_on(*NATIVE, INTERPRETED_16)
@pytest.mark.parametrize("fp8", [False, True])
def test_latent_attention_at_deepseeks_width(subject, fp8):
    check_attention(subject, Shape(40, 1, 576, 16, tail=64, fp8=fp8), [(33, 1), (15, 2)])


def test_an_fp8_cache_rounds_to_the_nearest_and_saturates(subject):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    sizes = torch.cat(
        [exact, ties, ties * 1.01, ties * 0.99, torch.tensor([449, 464, 480, 1e3, 6e4, 1e-4, 0])]
    )
    values = torch.cat([sizes, -sizes]).view(-1, 128).to(subject.device, subject.dtype)
    qkv, angles, pool, batch = scene(subject, Shape(1, 1, 128, 16, fp8=True), [(0, 1)] * len(values))
    qkv[:, 256:] = values
    # With one key, the result is its value as the cache has it.
    ours = subject.kernels.attention(qkv, angles, pool, 0, batch, 0.1, 0)
    assert torch.equal(ours.float(), values.clamp(-448, 448).to(FP8).float())


@only_on(*NATIVE, INTERPRETED_16)
def test_attention_over_a_long_context_with_sharp_scores(subject, monkeypatch):
    monkeypatch.setattr(kernel_set, "BUSY_PROGRAMS", kernel_set.MAX_PARTITIONS)  # for the most partitions
    qkv, angles, pool, batch = scene(subject, Shape(2, 1, 64, 16), [(4200, 1)])
    expected = ORACLE.attention(qkv.clone(), angles, pool.clone(), 0, batch, 0.5, 0)
    ours = subject.kernels.attention(qkv, angles, pool, 0, batch, 0.5, 0)
    subject.check(ours, expected, 4 * TOLERANCE[subject.dtype])


@only_on(*NATIVE, INTERPRETED_16)
def test_attention_reaches_pages_past_32_bits(subject):
    shape, step = Shape(2, 1, 64, 16), [(20, 1), (13, 5)]
    qkv, angles, small, batch = scene(subject, shape, step)
    expected = ORACLE.attention(qkv.clone(), angles, small.clone(), 1, batch, 0.1, 0)
    far = 2**31 // small[0].numel() + 1
    pool = small.new_empty(far + len(small), *small.shape[1:])  # on a CPU, costs nothing until touched
    pool[far:] = small
    batch = scene(subject, shape, step, first_page=far)[3]
    subject.check(subject.kernels.attention(qkv, angles, pool, 1, batch, 0.1, 0), expected)
