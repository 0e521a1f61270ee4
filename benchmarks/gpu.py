"""Times a Llama-3-8B-shaped model and each Triton kernel, beside the card's own limits and the peers.

It needs no network: weights are seeded. With --tiny it runs on a CPU, which shows only that it works.
"""

import argparse
import contextlib
import gc
import math
import os
import random
import statistics
import time
import warnings
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig

from common.messages import Job, Sampling, Submit
from decode.role import DecodeRole
from engine.cache.layout import KVLayout
from engine.kernels.matrix import FP8, Matrix
from engine.models.checkpoint.loader import WeightLoader
from engine.models.checkpoint.tensors import EMBEDDING, is_projection
from engine.models.checkpoint.weights import SeededWeights
from engine.models.config import parse_config
from engine.models.decoder import Decoder
from engine.runner.batches import batch_of
from engine.runner.graphs import CudaRecorder, DecodeGraphs, Launch
from engine.runner.runner import Runner, allocate_pool
from engine.scheduler.core import Core
from engine.scheduler.step import Draw, Kind, Span
from kvbaton.sim.worker import describe

PAGE_SIZE = 16
BUDGET_S = 360  # no part starts after this, so that the run ends within 8 minutes
MOST_IDLE = 0.03
SAMPLINGS = {"greedy": Sampling(), "sampled": Sampling(1.0), "top-p": Sampling(0.6, top_p=0.9)}
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Sizes(NamedTuple):
    llama: dict[str, int]
    batch: int
    context: int
    prompt: int
    experts: tuple[int, int, int, int]  # how many, how many for a token, hidden size, inner size
    latent: tuple[int, int, int]  # heads, the latent's width, its rotated end's
    limit_side: int  # of the square matrices that find the card's limits


def llama(vocabulary: int, hidden: int, inner: int, layers: int, heads: int, kv_heads: int) -> dict[str, int]:
    names = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    return dict(zip(names.split(), (vocabulary, hidden, inner, layers, heads, kv_heads), strict=True))


# The experts are Qwen3-30B-A3B's, and the latent is what one of DeepSeek-V3's 8 ranks has.
FULL = Sizes(llama(128256, 4096, 14336, 32, 32, 8), 64, 2048, 8192, (128, 8, 2048, 768), (16, 512, 64), 8192)
TINY = Sizes(llama(64, 32, 32, 1, 2, 1), 2, 16, 4, (2, 1, 32, 16), (2, 32, 16), 32)


class Result(NamedTuple):
    name: str
    seconds: float
    moved: float = 0  # bytes, for work that memory limits
    operations: float = 0  # for work that arithmetic limits
    target: float | None = None  # a share of that limit
    peer: tuple[str, float] | None = None
    idle: float | None = None  # for a gap between steps, its share of the time; `target` is then the most


class Bench:
    def __init__(self, tiny: bool) -> None:
        from engine.kernels.triton.kernel_set import TritonKernels  # only now: it reads TRITON_INTERPRET

        self.sizes, self.device = (TINY, torch.device("cpu")) if tiny else (FULL, torch.device("cuda"))
        self.dtype = torch.float16 if tiny else torch.bfloat16  # the interpreter cannot multiply bfloat16
        self.kernel_set, self.kernels, self.tiny = TritonKernels, TritonKernels(), tiny
        self.config = parse_config(self.sizes.llama | {"model_type": "llama"})
        self.peer_steps: dict[str, tuple[str, float]] = {}

    def wall(self, call: Callable[[], object], rounds: int = 5) -> float:
        """The median time of a call, with all of Python's part in it."""
        times = []
        for _ in range(1 if self.tiny else rounds + 2):
            start = time.perf_counter()
            call()
            torch.get_device_module(self.device).synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[-rounds:])

    def on_device(self, call: Callable[[], object]) -> float:
        """The time of a call's kernels alone: ten calls make one graph."""
        count = 1 if self.tiny else 10

        def launch() -> None:
            for _ in range(count):
                call()

        return self.wall(self.recorder()(launch)) / count

    def recorder(self) -> Callable[[Launch], Launch]:
        return (lambda launch: launch) if self.tiny else CudaRecorder()

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(*shape, dtype=self.dtype, device=self.device)

    def limits(self) -> tuple[float, float]:
        """Bytes and operations a second."""
        side = self.sizes.limit_side
        large, square = self.randn(16 * side, side), self.randn(side, side)
        copy = torch.empty_like(large)
        reading, copying = self.on_device(large.sum), self.on_device(lambda: copy.copy_(large)) / 2
        multiplying = self.on_device(lambda: functional.linear(square, square))
        return large.nbytes / min(reading, copying), 2 * side**3 / multiplying

    def cases(self) -> dict[str, tuple[int, int, int]]:
        """Sequences, their tokens already computed, and their new ones."""
        batch, context, prompt = self.sizes.batch, self.sizes.context, self.sizes.prompt
        return {
            f"decode 1 x {context}": (1, context - 1, 1),
            f"decode {batch} x {context}": (batch, context - 1, 1),
            f"prefill {prompt}": (1, 0, prompt),
        }

    def transformers(self) -> Iterator[Result]:
        """Its times appear beside our steps."""
        with self.device:
            model = AutoModelForCausalLM.from_config(LlamaConfig(**self.sizes.llama), dtype=self.dtype).eval()
        for name, (count, done, new) in self.cases().items():
            tokens = torch.randint(self.config.vocab_size, (count, done + new), device=self.device)
            cache = model(tokens[:1, :done], logits_to_keep=1).past_key_values if done else None
            if cache:
                cache.batch_repeat_interleave(count)

            def step(fresh: torch.Tensor = tokens[:, done:], cache: Any = cache) -> None:
                model(fresh, past_key_values=cache, logits_to_keep=1).logits.argmax(-1).tolist()

            self.peer_steps[name] = "transformers", self.wall(step)
        yield from ()

    def steps(self) -> Iterator[Result]:
        config, weights = self.config, SeededWeights(self.config, self.device)
        layout = KVLayout.of(config, PAGE_SIZE, self.dtype.itemsize)
        pool = allocate_pool(layout, self.pages(), self.dtype, self.device).normal_()
        read = sum(math.prod(shape) for name, shape in weights.shapes.items() if name != EMBEDDING)
        multiplied = sum(math.prod(shape) for name, shape in weights.shapes.items() if is_projection(name))
        for deterministic in (False, True):
            model = Decoder(
                WeightLoader(config, weights, self.kernel_set(deterministic), self.dtype, self.device)
            )
            graphs = DecodeGraphs(model, pool, self.sizes.batch, self.sizes.context, self.recorder())
            runner = Runner(model, pool, graphs)
            for name, (count, done, new) in self.cases().items():
                step = self.spans(count, done, new)
                result = Result(name, self.wall(lambda: runner.run(step)), peer=self.peer_steps.get(name))  # noqa: B023
                if new == 1:
                    cached = count * (done + 1) * layout.page_bytes / PAGE_SIZE
                    result = result._replace(moved=2 * read + cached, target=0.8)
                else:
                    attending = config.num_hidden_layers * 2 * new**2 * config.hidden_size
                    result = result._replace(operations=2 * multiplied * new + attending, target=0.7)
                yield result._replace(name=f"{name}, deterministic", target=None) if deterministic else result
            if not deterministic:
                yield from self.gaps(model, pool)

    def gaps(self, model: Decoder, pool: torch.Tensor) -> Iterator[Result]:
        """From a step's logits to the next one's start, sampling included, under the real scheduler."""
        marks: list[Any] = []

        def mark() -> None:
            marks.append(time.perf_counter() if self.tiny else torch.cuda.Event(enable_timing=True))
            if not self.tiny:
                marks[-1].record()

        def between(earlier: Any, later: Any) -> float:
            return float(later - earlier if self.tiny else earlier.elapsed_time(later) / 1000)

        def record(launch: Launch, recorder: Callable[[Launch], Launch] = self.recorder()) -> Launch:  # noqa: B008
            replay = recorder(launch)

            def marked() -> None:
                mark()
                replay()
                mark()

            return marked

        batch, context = self.sizes.batch, self.sizes.context
        runner = Runner(model, pool, DecodeGraphs(model, pool, batch, context, record))
        for name, sampling in SAMPLINGS.items():
            marks.clear()
            serve(runner, Job("", [1, 2], min(50, context // 4), sampling), batch, context)
            gaps = list(map(between, marks[1::2], marks[2::2]))
            share = sum(gaps) / between(marks[0], marks[-1])
            target = MOST_IDLE if sampling.greedy else None
            yield Result(
                f"between steps of {batch}, {name}", statistics.mean(gaps), target=target, idle=share
            )

    def attention(self) -> Iterator[Result]:
        heads, kv_heads, dim = (
            self.config.num_attention_heads,
            self.config.num_key_value_heads,
            self.config.head_dim,
        )
        latent_heads, rank, tail = self.sizes.latent
        # Query heads, a page's KV heads, planes and width, the rotated width, and the cache's dtype.
        kinds = {
            "attention": (heads, kv_heads, 2, dim, dim, self.dtype),
            "attention, FP8 cache": (heads, kv_heads, 2, dim, dim, FP8),
            "latent attention": (latent_heads, 1, 1, rank + tail, tail, self.dtype),
        }
        for kind, shape in kinds.items():
            for name, case in list(self.cases().items())[1:]:
                result = self.attend(f"{kind}, {name}", case, *shape)
                if kind == "attention":
                    result = result._replace(
                        peer=self.fastest_sdpa(*case), target=0.85 if result.moved else None
                    )
                yield result

    def attend(
        self,
        name: str,
        case: tuple[int, int, int],
        heads: int,
        kv_heads: int,
        planes: int,
        width: int,
        rotated: int,
        cache: torch.dtype,
    ) -> Result:
        """With RoPE and the cache write, which SDPA leaves out."""
        count, done, new = case
        pool = self.randn(self.pages(), kv_heads, 2, planes, PAGE_SIZE, width).to(cache)
        batch = batch_of(self.spans(*case), PAGE_SIZE, self.device)
        qkv = self.randn(count * new, (heads + planes * kv_heads) * width)
        rotation = torch.full((count * new, rotated), 0.5**0.5, device=self.device)
        seconds = self.on_device(
            lambda: self.kernels.attention(qkv, rotation, pool, 0, batch, width**-0.5, 0)
        )
        if new == 1:
            return Result(
                name, seconds, moved=count * (done + 1) * kv_heads * planes * width * cache.itemsize
            )
        return Result(
            name, seconds, operations=new**2 * heads * (2 * width - (rotated if planes == 1 else 0))
        )

    def fastest_sdpa(self, count: int, done: int, new: int) -> tuple[str, float] | None:
        """On contiguous keys and values. Not every backend takes every shape."""
        config, times = self.config, {}
        query = self.randn(count, config.num_attention_heads, new, config.head_dim)
        keys, values = self.randn(2, count, config.num_key_value_heads, done + new, config.head_dim)
        for backend in BACKENDS:
            with (
                contextlib.suppress(RuntimeError),
                sdpa_kernel(backend),
                warnings.catch_warnings(action="ignore"),
            ):
                times[f"SDPA {backend.name.split('_')[0].lower()}"] = self.on_device(
                    lambda: functional.scaled_dot_product_attention(
                        query, keys, values, is_causal=new > 1, enable_gqa=True
                    )
                )
        return min(times.items(), key=lambda each: each[1], default=None)

    def fp8_matrices(self) -> Iterator[Result]:
        shape = 2 * self.config.intermediate_size, self.config.hidden_size
        wide = Matrix(self.randn(*shape))
        for kind, weight in {"channel": wide.quantized(FP8), "block": self.in_blocks(wide)}.items():
            for rows in (1, self.sizes.prompt):
                x = self.randn(rows, shape[1])
                ours, cublas = (
                    self.on_device(lambda: self.kernels.linear(x, each, self.dtype))  # noqa: B023
                    for each in (weight, wide)
                )
                work = (
                    {"moved": math.prod(shape)} if rows == 1 else {"operations": 2 * rows * math.prod(shape)}
                )
                yield Result(
                    f"FP8 GEMM by {kind}, {rows} rows", ours, **work, peer=("cuBLAS, 16 bits", cublas)
                )

    def experts(self) -> Iterator[Result]:
        experts, count, hidden, inner = self.sizes.experts
        wide = [
            Matrix(self.randn(experts, *shape) / hidden**0.5)
            for shape in ((2 * inner, hidden), (hidden, inner))
        ]
        for kind, stacks in {"experts": wide, "FP8 experts": [*map(self.in_blocks, wide)]}.items():
            for tokens in (self.sizes.batch, self.sizes.prompt):
                x = self.randn(tokens, hidden)
                shares, chosen = torch.rand(tokens, experts, device=self.device).topk(count)
                seconds = self.on_device(lambda: self.kernels.experts(x, *stacks, chosen, shares))  # noqa: B023
                name, each = f"{kind}, {tokens} tokens", 3 * hidden * inner
                if tokens == self.sizes.batch:
                    yield Result(name, seconds, moved=len(chosen.unique()) * each * stacks[0].values.itemsize)
                else:
                    yield Result(name, seconds, operations=2 * tokens * count * each)

    def in_blocks(self, weight: Matrix) -> Matrix:
        *rows, inputs = weight.values.shape
        return Matrix(weight.values.to(FP8), torch.ones(*rows, -(-inputs // 128), device=self.device), 128)

    def pages(self) -> int:
        return max(count * -(-(done + new) // PAGE_SIZE) for count, done, new in self.cases().values())

    def spans(self, count: int, done: int, new: int) -> list[Span]:
        """Pages are scattered, as in a pool that has been in use for a while."""
        rng, each = random.Random(0), -(-(done + new) // PAGE_SIZE)
        pages, draw = array("i", rng.sample(range(self.pages()), count * each)), Draw(Sampling(), 0, 0)
        tokens = rng.choices(range(self.config.vocab_size), k=new)
        return [
            Span(Kind.FIRST, tokens, done, pages[index * each :][:each], [draw]) for index in range(count)
        ]


def serve(runner: Runner, job: Job, copies: int, context: int) -> None:
    """A decode worker's loop, without its sockets."""
    info = describe("", "decode", len(runner.pool), PAGE_SIZE, chunk_size=context, max_running=copies)
    core = Core(info, [DecodeRole], runs_ahead=True)
    for number in range(copies):
        core.receive(b"", Submit(replace(job, id=str(number)), 0), 0)
    while step := core.scheduler.next_step(0):
        core.scheduler.step_ended(runner.run(step.spans, step.ahead), 0)
        core.take_actions()


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small shapes, in Triton's interpreter")
    tiny = parser.parse_args().tiny
    if tiny:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU. Add --tiny to check on a CPU that the benchmark runs.")
    bench, deadline, problems = Bench(tiny), time.monotonic() + BUDGET_S, []
    bandwidth, rate = bench.limits()
    card = "Triton's interpreter" if tiny else torch.cuda.get_device_name()
    title = f"{card}: {bandwidth / 1e12:.2f} TB/s, {rate / 1e12:.0f} TFLOP/s"
    table = Table("", "ms", "share", "target", "peer", "its ms", title=title)
    for part in (bench.transformers, bench.steps, bench.attention, bench.fp8_matrices, bench.experts):
        gc.collect()
        torch.cuda.empty_cache()
        if time.monotonic() > deadline:
            problems.append(f"{part.__name__}: no time was left")
            continue
        try:
            for each in part():
                share = each.idle or (each.moved / bandwidth + each.operations / rate) / each.seconds
                table.add_row(
                    each.name,
                    f"{each.seconds * 1000:.3f}",
                    f"{share:.1%} of {'the time' if each.idle else 'memory' if each.moved else 'FLOP/s'}",
                    f"{'under ' * bool(each.idle)}{each.target:.0%}" if each.target else "",
                    *((each.peer[0], f"{each.peer[1] * 1000:.3f}") if each.peer else ()),
                )
                if each.target and (share > each.target if each.idle else share < each.target) and not tiny:
                    problems.append(f"{each.name}: it misses its target")
        except Exception as error:  # one part's failure must not cost the figures of the others
            problems.append(f"{part.__name__}: {error!r}")
    Console(width=120).print(table)
    print(*problems, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    raise SystemExit(main())
