"""Shows how much of a handoff hides behind prefill, and what its checksums cost, from real workers' logs."""

import argparse
import random
import re
import statistics
import tempfile
from pathlib import Path

import httpx
from rich.console import Console
from rich.table import Table
from running import up

CHUNKS, CHUNK, PAGE = 8, 512, 16
TARGET = 1 / 3
CHECKSUM_TARGET = 0.02
EVENT = re.compile(r"(prefill|decode)-0: (step|read|checksum|committed) from (\S+) to (\S+)")
Timeline = dict[str, list[tuple[float, float]]]


class Cluster:
    def __init__(self, url: str, log: Path) -> None:
        self._url, self._log = url, log

    def timeline(self, prompt: list[int], max_tokens: int) -> Timeline:
        seen = self._log.stat().st_size
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        httpx.post(f"{self._url}/v1/completions", json=body, timeout=600, trust_env=False).raise_for_status()
        events: Timeline = {}
        for role, event, start, end in EVENT.findall(self._log.read_bytes()[seen:].decode()):
            events.setdefault(f"{role} {event}", []).append((float(start), float(end)))
        return events

    def measure(self, rng: random.Random) -> tuple[int, float, float, float, float]:
        """Reads that ended before prefill did; the wait after it; and the time to move a whole prompt.

        Then the checksums' share, for a new prompt and for one that only the prefill worker has cached.
        """
        fresh, cached = (rng.choices(range(1000, 9000), k=CHUNKS * CHUNK) for _ in range(2))
        events = self.timeline(fresh, 2)
        assert len(events["prefill step"]) == CHUNKS
        prefilled = events["prefill step"][-1][1]
        early = sum(end < prefilled for _, end in events["decode read"])
        wait = events["decode committed"][0][1] - prefilled
        # One token needs no decode worker. Asked again, prefill has the pages at once and decode has none.
        self.timeline(cached, 1)
        again = self.timeline([*cached, 1], 2)
        whole = max(end - start for start, end in again["decode read"])
        return early, wait, whole, checksum_share(events), checksum_share(again)


def checksum_share(events: Timeline) -> float:
    """Of the time to the first decoded token. It counts both workers' sums, even those that prefill hides."""
    spent = sum(end - start for role in ("prefill", "decode") for start, end in events[f"{role} checksum"])
    return spent / (events["decode step"][0][1] - events["prefill step"][0][0])


def run(backend: str, rounds: int) -> list[float]:
    flags = f"--transfer-backend={backend}", f"--chunked-prefill-size={CHUNK}", "--log-level=debug"
    pool = f"--kv-cache-tokens={CHUNKS * CHUNK + 2 * PAGE}"
    with (
        tempfile.NamedTemporaryFile("a") as log,
        up("--disaggregate=always", *flags, pool, log=log) as running,
    ):
        cluster, rng = Cluster(running.url, Path(log.name)), random.Random(0)
        cluster.timeline([1] * CHUNKS * CHUNK, 2)  # touches all of both pools, as a day's use would
        measured = [cluster.measure(rng) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*measured, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", default=["tcp", "shm", "mooncake", "nixl"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    table = Table("backend", "reads ended during prefill", "wait to commit, ms", "whole prompt, ms", "share")
    table.add_column("checksums, of the time to the first decoded token")
    table.add_column("if prefill has it all cached")
    met = True
    for backend in options.backend:
        early, wait, whole, checksums, when_cached = run(backend, options.rounds)
        table.add_row(
            backend,
            f"{early:g} of {CHUNKS}",
            f"{wait * 1e3:.1f}",
            f"{whole * 1e3:.1f}",
            f"{wait / whole:.0%}",
            f"{checksums:.2%}",
            f"{when_cached:.1%}",
        )
        met &= early == CHUNKS - 1 and wait < whole * TARGET and checksums < CHECKSUM_TARGET
    Console().print(table)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
