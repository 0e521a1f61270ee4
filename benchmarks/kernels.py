"""Times whole steps of a real model on each CPU kernel set, side by side on one core."""

import argparse
import os
import random
import statistics
import time
from array import array

import torch
from rich.console import Console
from rich.table import Table

from common import hub
from common.messages import Sampling
from common.settings import DEFAULT_MODEL
from engine.cache.layout import KVLayout
from engine.kernels.choose import choose_kernels
from engine.models.checkpoint.loader import WeightLoader
from engine.models.checkpoint.weights import Checkpoint
from engine.models.config import read_config
from engine.models.decoder import Decoder
from engine.runner.pools import allocate_pool
from engine.runner.runner import Runner
from engine.scheduler.step import Draw, Kind, Span

PAGE_SIZE = 16
# Name: sequences, tokens already computed, new tokens, and the least speed-up over torch.
CASES = {
    "decode 1 x 64": (1, 64, 1, 2.0),
    "decode 1 x 1,024": (1, 1024, 1, 2.0),
    "decode 16 x 160": (16, 160, 1, 2.0),
    "decode 16 x 1,024": (16, 1024, 1, 2.0),
    "prefill 128": (1, 0, 128, 1.0),
    "prefill 1,024": (1, 0, 1024, 1.0),
}
PAGES = max(count * ((done + new) // PAGE_SIZE + 1) for count, done, new, _ in CASES.values())


def load(model: str, kernels: str, dtype: torch.dtype) -> Runner:
    folder, cpu = hub.download(model, None, hub.SMALL_FILES + hub.WEIGHT_FILES), torch.device("cpu")
    config = read_config(folder)
    weights, kernel_set = Checkpoint(folder, config), choose_kernels(kernels, cpu, dtype, 1)
    decoder = Decoder(WeightLoader(config, weights, kernel_set, dtype, cpu))
    pool = allocate_pool(KVLayout.of(config, PAGE_SIZE, dtype.itemsize), PAGES, dtype, cpu)
    return Runner(decoder, pool.normal_())


def spans(count: int, done: int, new: int) -> list[Span]:
    """Pages are scattered, as in a pool that has been in use for a while."""
    rng, each = random.Random(0), (done + new) // PAGE_SIZE + 1
    pages = array("i", rng.sample(range(PAGES), count * each))
    draw = Draw(Sampling(), 0, 0)
    return [
        Span(Kind.FIRST, rng.choices(range(1000), k=new), done, pages[i * each :][:each], [draw])
        for i in range(count)
    ]


def milliseconds(runner: Runner, step: list[Span]) -> float:
    start = time.perf_counter()
    runner.run(step)
    return (time.perf_counter() - start) * 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--kernels", nargs="+", default=["auto"], help="the sets to compare with torch")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)

    runners = [
        load(options.model, name, getattr(torch, options.dtype)) for name in ["torch", *options.kernels]
    ]
    table = Table("median ms a step", *(runner.model.kernels.name for runner in runners), "target")
    met = True
    for name, (count, done, new, target) in CASES.items():
        step = spans(count, done, new)
        # The sets take turns, so that a noisy moment hits them all. The first round warms up.
        rounds = [[milliseconds(runner, step) for runner in runners] for _ in range(options.rounds + 1)]
        base, *others = (statistics.median(times) for times in zip(*rounds[1:], strict=True))
        table.add_row(
            name, f"{base:.1f}", *(f"{ms:.1f} ({base / ms:.1f}x)" for ms in others), f"{target:.0f}x"
        )
        met &= base / others[0] >= target
    Console().print(table)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
