"""Starts the default cluster, and measures how soon it is ready and what it uses at rest."""

import argparse
import compileall
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil
from running import up

HERE = Path(__file__).resolve().parents[1]
TARGET_PERCENT = 1.0
TARGET_RATIO = 0.5


def seconds_to_ready(checkout: Path, cache: str, flags: list[str]) -> float:
    # The hub's cache would move with ours.
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    hub = os.environ.get("HF_HOME") or str(home / "huggingface")
    with patch.dict(os.environ, PYTHONPATH=str(checkout), XDG_CACHE_HOME=cache, HF_HOME=hub):
        start = time.monotonic()
        with up("--log-level=error", *flags, speculate=True):
            return time.monotonic() - start


def starts_soon(other: Path | None, rounds: int, flags: list[str]) -> bool:
    times: dict[Path, list[float]] = {checkout: [] for checkout in (HERE, other) if checkout}
    for checkout in times:  # as an installation does
        for package in checkout.glob("*/__init__.py"):
            compileall.compile_dir(package.parent, quiet=1)
    with tempfile.TemporaryDirectory() as cache:
        print(f"a model's first start: ready after {seconds_to_ready(HERE, cache, flags):.2f} s")
        for _ in range(rounds):
            for checkout, taken in times.items():
                taken.append(seconds_to_ready(checkout, cache, flags))
    for checkout, taken in times.items():
        print(
            f"{checkout}: ready after {statistics.median(taken):.2f} s ({min(taken):.2f} to {max(taken):.2f})"
        )
    if other is None:
        return True
    ratio = statistics.median(times[HERE]) / statistics.median(times[other])
    print(f"that is {ratio:.2f} of the other checkout's time (target: {TARGET_RATIO:g})")
    return ratio <= TARGET_RATIO


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def rests(seconds: float, flags: list[str]) -> bool:
    with up("--log-level=error", *flags, speculate=True) as cluster:
        # One request first, so that every link and thread exists.
        httpx.post(f"{cluster.url}/v1/completions", json={"prompt": [1, 2, 3]}, timeout=60).raise_for_status()
        time.sleep(1)
        processes = [cluster.process, *cluster.process.children(recursive=True)]
        before = cpu_seconds(processes)
        time.sleep(seconds)
        percent = (cpu_seconds(processes) - before) / seconds * 100
        for process in processes:
            name, memory = process.cmdline()[0], process.memory_full_info()
            name = "kvbaton up" if process is cluster.process else name
            print(f"{name}: {memory.rss >> 20} MiB resident, of which {memory.uss >> 20} are not shared")
    print(
        f"at rest: {percent:.2f}% of one core, for {len(processes)} processes (target: {TARGET_PERCENT:g}%)"
    )
    return percent < TARGET_PERCENT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `kvbaton up`.")
    parser.add_argument("--seconds", type=float, default=30, help="of rest; 0 leaves it out")
    parser.add_argument("--rounds", type=int, default=5, help="of starts; 0 leaves them out")
    parser.add_argument("--against", type=Path, help="a checkout, with its kernels built, to take turns with")
    options, flags = parser.parse_known_args()
    other = options.against and options.against.resolve()
    if other and (other == HERE or not (other / "kvbaton/__main__.py").exists()):
        parser.error(
            f"--against {other} is not another checkout of kvbaton. Make one with `git worktree add`."
        )
    met = [
        not options.rounds or starts_soon(other, options.rounds, flags),
        not options.seconds or rests(options.seconds, flags),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
