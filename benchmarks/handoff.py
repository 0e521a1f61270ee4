"""Shows how much of a handoff hides behind prefill, and what its checksums cost, from real workers' logs."""

import argparse
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import httpx
from rich.console import Console
from rich.table import Table
from running import up

from engine.scheduler.core import TICK_S

CHUNK, PAGE = 512, 16
BEYOND_COPY_TARGET_S = 0.003
CHECKSUM_TARGET = 0.02
EVENT = re.compile(r"(prefill|decode)-0: (step|read|copy|checksum|committed) from (\S+) to (\S+)")
Timeline = dict[str, list[tuple[float, float]]]


class Figures(NamedTuple):
    early: float  # reads that ended before prefill did
    wait: float  # from the end of prefill until decode commits the pages
    beyond_copy: float  # what is left of that, without the transport's copy of the last chunk
    whole: float  # the time to move a whole prompt
    checksums: float  # their share for a new prompt
    when_cached: float  # and for one that only the prefill worker has cached


class Cluster:
    def __init__(self, url: str, log: Path, chunks: int) -> None:
        self._url, self._log, self._chunks = url, log, chunks

    def timeline(self, prompt: list[int], max_tokens: int) -> Timeline:
        seen = self._log.stat().st_size
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        httpx.post(f"{self._url}/v1/completions", json=body, timeout=600, trust_env=False).raise_for_status()
        time.sleep(1.5 * TICK_S)  # a worker writes its timeline at each tick
        events: Timeline = {}
        for role, event, start, end in EVENT.findall(self._log.read_bytes()[seen:].decode()):
            events.setdefault(f"{role} {event}", []).append((float(start), float(end)))
        return events

    def measure(self, rng: random.Random) -> Figures:
        fresh, cached = (rng.choices(range(1000, 9000), k=self._chunks * CHUNK) for _ in range(2))
        events = self.timeline(fresh, 2)
        assert len(events["prefill step"]) == self._chunks
        prefilled = events["prefill step"][-1][1]
        early = sum(end < prefilled for _, end in events["decode read"])
        wait = events["decode committed"][0][1] - prefilled
        copy = events["decode copy"][-1][1] - events["decode copy"][-1][0]
        # One token needs no decode worker. Asked again, prefill has the pages at once and decode has none.
        self.timeline(cached, 1)
        again = self.timeline([*cached, 1], 2)
        whole = max(end - start for start, end in again["decode read"])
        return Figures(early, wait, wait - copy, whole, checksum_share(events), checksum_share(again))


def checksum_share(events: Timeline) -> float:
    """Of the time to the first decoded token. It counts both workers' sums, even those that prefill hides."""
    spent = sum(end - start for role in ("prefill", "decode") for start, end in events[f"{role} checksum"])
    return spent / (events["decode step"][0][1] - events["prefill step"][0][0])


def run(backend: str, chunks: int, rounds: int) -> Figures:
    flags = f"--transfer-backend={backend}", f"--chunked-prefill-size={CHUNK}", "--log-level=debug"
    pool = f"--kv-cache-tokens={chunks * CHUNK + 2 * PAGE}"
    with (
        tempfile.NamedTemporaryFile("a") as log,
        up("--disaggregate=always", *flags, pool, log=log) as running,
    ):
        cluster, rng = Cluster(running.url, Path(log.name), chunks), random.Random(0)
        cluster.timeline([1] * chunks * CHUNK, 2)  # touches all of both pools, as a day's use would
        measured = [cluster.measure(rng) for _ in range(rounds)]
    return Figures(*map(statistics.median, zip(*measured, strict=True)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", default=["tcp", "shm", "mooncake", "nixl"])
    parser.add_argument("--chunks", type=int, default=8, choices=range(1, 16), metavar="1..15")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    table = Table("backend", "reads ended during prefill", "wait to commit, ms", "beyond the copy, ms")
    table.add_column("whole prompt, ms")
    table.add_column("checksums, of the time to the first decoded token")
    table.add_column("if prefill has it all cached")
    met = True
    for backend in options.backend:
        early, wait, beyond_copy, whole, checksums, when_cached = run(backend, options.chunks, options.rounds)
        table.add_row(
            backend,
            f"{early:g} of {options.chunks}",
            f"{wait * 1e3:.1f}",
            f"{beyond_copy * 1e3:.1f}",
            f"{whole * 1e3:.1f}",
            f"{checksums:.2%}",
            f"{when_cached:.1%}",
        )
        met &= (
            early == options.chunks - 1 and beyond_copy < BEYOND_COPY_TARGET_S and checksums < CHECKSUM_TARGET
        )
    Console().print(table)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
