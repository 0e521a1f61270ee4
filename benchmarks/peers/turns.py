"""Measures a row at a time. Within a row the servers take turns, so that a slow spell hits them alike."""

import contextlib
import statistics
import sys
import time
from collections.abc import Iterator
from datetime import date

from benchmarks.peers import goodput, rows
from benchmarks.peers.launch import FAULTS, Running
from benchmarks.peers.record import Measurement
from benchmarks.peers.setups import SERVERS, Bench, Setup
from kvbaton.bench.serve.client import Client
from kvbaton.bench.serve.results import LEAST_WAITS, Slo

Plan = dict[str, dict[str, Setup]]  # for each server, its setup on each row
Key = tuple[str, Setup]


class Turns:
    """A setup starts before its first row and ends after its last, so that few hold memory at once."""

    def __init__(self, bench: Bench, plan: Plan) -> None:
        self._bench, self._plan = bench, plan
        self._running: dict[Key, Running] = {}
        self._rows_left = [(server, setup) for server, setups in plan.items() for setup in setups.values()]
        self.results: dict[Key, Measurement] = {}

    def figures(self, server: str) -> rows.Figures:
        theirs = [each.figures for each in self.results.values() if each.server == server]
        return {name: value for figures in theirs for name, value in figures.items()}

    def measure(self, row: str, rounds: int) -> None:
        with self._row(row) as keys:
            samples: dict[Key, list[rows.Figures]] = {key: [] for key in keys}
            for first in range(rounds):
                for key in keys[first % len(keys) :] + keys[: first % len(keys)]:
                    if key in self._running:
                        with self._unless_it_fails(key), self._turn(key) as client:
                            samples[key].append(figures := rows.ROWS[row].measure(client))
                            _say(key, *(f"{name} {value:.4g}" for name, value in figures.items()))
            for key, taken in samples.items():
                if key in self._running:
                    self._note(
                        key, {name: statistics.median(each[name] for each in taken) for name in taken[0]}
                    )

    def search(self, searches: dict[str, goodput.Search], slo: Slo, deadline: float) -> None:
        """Trials go on until every search is settled, or the next would pass the deadline."""
        with self._row("goodput") as keys:
            longest = (LEAST_WAITS + 1) * (slo.ttft_s or 0)
            while keys := [key for key in keys if key in self._running and not searches[key[0]].settled]:
                for key in keys:
                    search, began = searches[key[0]], time.monotonic()
                    if began + longest > deadline and "goodput" in self.results[key].figures:
                        return
                    with self._unless_it_fails(key), self._turn(key) as client:
                        was_good = goodput.trial(client, slo, search.rate)
                        _say(
                            key,
                            f"{search.rate:.3g} requests a second is {'good' if was_good else 'too many'}",
                        )
                        search.note(was_good)
                        self._note(key, search.figures)
                    longest = max(longest, time.monotonic() - began)

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].close()

    @contextlib.contextmanager
    def _row(self, row: str) -> Iterator[list[Key]]:
        keys = [(server, setups[row]) for server, setups in self._plan.items()]
        for key in keys:
            if key not in self.results:
                self._start(key)
        yield keys
        for key in keys:
            self._rows_left.remove(key)
            if key in self._running and key not in self._rows_left:
                with self._unless_it_fails(key):
                    total, largest = self._running[key].memory()
                    self._note(key, {"memory_mb": total / 1e6, "process_mb": largest / 1e6})
                    self._running.pop(key).close()

    def _start(self, key: Key) -> None:
        server, setup = key
        self.results[key] = Measurement(server, SERVERS[server].version, str(setup), str(date.today()), {})
        self._running[key] = running = Running(self._bench, server, setup)
        with self._unless_it_fails(key):
            self._note(key, {"start_s": (start_s := running.start())})
            _say(key, f"started in {start_s:.3g} s")
            with self._turn(key) as client:
                rows.warm(client)

    @contextlib.contextmanager
    def _turn(self, key: Key) -> Iterator[Client]:
        with self._running[key].turn():
            rows.wake(client := self._running[key].client())
            yield client
        self._note(key, {"disturbance": self._running[key].disturbance})

    @contextlib.contextmanager
    def _unless_it_fails(self, key: Key) -> Iterator[None]:
        """The other servers go on."""
        try:
            yield
        except FAULTS as error:
            self.results[key].error = str(error)
            _say(key, f"failed: {error}. Its output is in {self._running[key].log}.")
            self._running.pop(key).close()

    def _note(self, key: Key, figures: rows.Figures) -> None:
        self.results[key].figures |= {name: float(f"{value:.4g}") for name, value in figures.items()}


def _say(key: Key, *words: str) -> None:
    print(f"{time.strftime('%X')} {SERVERS[key[0]].title} ({key[1]}):", *words, file=sys.stderr)
