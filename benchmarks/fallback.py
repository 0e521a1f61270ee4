"""Times whole steps of one model as a native family and through transformers, side by side on one core."""

import argparse
import os
import statistics

from rich.console import Console
from rich.table import Table

from benchmarks.kernels import CASES, PAGE_SIZE, PAGES, milliseconds, spans
from common.settings import DEFAULT_MODEL, WorkerSettings
from engine.runner.loading import load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="of a native family")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    flags = {"model": options.model, "device": "cpu", "threads": 1, "kv_cache_tokens": PAGES * PAGE_SIZE}
    runners = [load(WorkerSettings(model_impl=impl, **flags)).runner for impl in ("native", "transformers")]
    for runner in runners:
        runner.pool.normal_()
    table = Table("median ms a step", "native", "transformers")
    for name, (count, done, new, _) in CASES.items():
        step = spans(count, done, new)
        # They take turns, so that a noisy moment hits both. The first round warms up.
        rounds = [[milliseconds(runner, step) for runner in runners] for _ in range(options.rounds + 1)]
        native, other = (statistics.median(times) for times in zip(*rounds[1:], strict=True))
        table.add_row(name, f"{native:.1f}", f"{other:.1f} ({other / native:.1f}x)")
    Console().print(table)


if __name__ == "__main__":
    main()
