"""Finds a peer's best setup for each row. A probe runs once for a processor and model, and is remembered."""

import contextlib
import hashlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from benchmarks.peers import install, rows
from benchmarks.peers.launch import FAULTS, MOST_DISTURBANCE, Running
from benchmarks.peers.setups import SERVERS, SPARE_CORE, Bench, Setup
from common.errors import UserError
from kvbaton.bench.serve.results import Slo

DTYPES = "float32", "float16", "bfloat16"  # every processor has the first, so it sets the pace
UNCHUNKED_ROWS = "stream", "prompt", "loop"
PAUSE_CHUNK, LEAST_CHUNK, MOST_CHUNK = 128, 32, 512
SHARE_OF_ITL = 0.8  # under load, a step has more streams than in the `pause` row
PATIENCE = 3  # a setup that takes this many times as long as another is emulating its type, and is dropped

# Gives a setup's figure on each of those rows, unless it was dropped.
Prober = Callable[[Setup, Sequence[str]], rows.Figures]


def choose(probe: Prober, options: Sequence[str], wanted: Sequence[str], slo: Slo) -> dict[str, Setup]:
    """Tries each type, then each option on the winner of each row, then chunks."""
    chunked = "pause" in wanted or "goodput" in wanted
    needed = [row for row in UNCHUNKED_ROWS if row in wanted or (chunked and row != "stream")]
    found = {Setup(dtype): probe(Setup(dtype), needed) for dtype in DTYPES}

    def leaders() -> dict[str, Setup]:
        return {row: max(found, key=lambda setup: found[setup].get(row, 0)) for row in needed}

    def pause_s(setup: Setup) -> float:
        return probe(setup, ["pause"])["pause"] / 1000

    for option in options:
        best = leaders()
        for leader in dict.fromkeys(best.values()):
            varied = leader._replace(options=(*leader.options, option))
            found[varied] = probe(varied, [row for row in needed if best[row] == leader])
    best = leaders()
    if chunked:
        best["pause"] = min(
            (best[row]._replace(chunk=PAUSE_CHUNK) for row in ("prompt", "loop")), key=pause_s
        )
    if "goodput" in wanted:
        # Larger chunks are more efficient, but one pause beyond the SLO spoils every running request.
        setup, allowed = best["pause"], SHARE_OF_ITL * (slo.itl_s or 0)
        while setup.chunk < MOST_CHUNK and 2 * pause_s(setup) <= allowed:
            setup = setup._replace(chunk=2 * setup.chunk)
        while setup.chunk > LEAST_CHUNK and pause_s(setup) > allowed:
            setup = setup._replace(chunk=setup.chunk // 2)
        best["goodput"] = setup
    return {row: best[row] for row in wanted}


class Probe(Struct):
    figure: float | None  # None if it was dropped
    seconds: float


class Notes(Struct):
    probes: dict[str, dict[str, Probe]] = {}  # by row, then by setup
    goodput: float | None = None  # where the last search ended, and the next begins


class Tuning:
    """One server's notes, in a file of the cache."""

    def __init__(self, bench: Bench, server: str) -> None:
        self._bench, self._server = bench, server
        processor = install.processor("model name"), install.processor("flags|Features"), len(bench.cores)
        key = repr((SERVERS[server].version, processor, install.weights_digest(bench.model)))
        self._path: Path = (
            bench.cache / "tuning" / f"{server}-{hashlib.sha256(key.encode()).hexdigest()[:8]}.json"
        )
        try:
            self.notes = msgspec.json.decode(self._path.read_bytes(), type=Notes)
        except FileNotFoundError:
            self.notes = Notes()
        except msgspec.DecodeError as error:
            raise UserError(f"cannot read {self._path}: {error}. Delete it.") from None

    def choose(self, wanted: Sequence[str], slo: Slo) -> dict[str, Setup]:
        server = SERVERS[self._server]
        if not server.tuned:
            return dict.fromkeys(wanted, Setup())
        # Of two cores, vLLM cannot spare one: that lost on every processor that was tried.
        options = [each for each in server.options if each != SPARE_CORE or len(self._bench.cores) > 2]
        return choose(self._probe, options, wanted, slo)

    def save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_bytes(msgspec.json.format(msgspec.json.encode(self.notes)) + b"\n")

    def _probe(self, setup: Setup, wanted: Sequence[str]) -> rows.Figures:
        def known() -> dict[str, Probe]:
            return {row: each[str(setup)] for row, each in self.notes.probes.items() if str(setup) in each}

        def missing() -> list[str]:
            dropped = any(probe.figure is None for probe in known().values())
            return [] if dropped else [row for row in wanted if row not in known()]

        if missing():
            with self._started(setup) as running:
                while left := missing():
                    others = self.notes.probes.setdefault(left[0], {})
                    with running.turn():
                        probe = _time(running, left[0], list(others.values()))
                    if running.disturbance > MOST_DISTURBANCE:  # a wrong choice would stay in the notes
                        raise UserError(
                            f"other programs took {running.disturbance:.0%} of the cores. "
                            "Try again when the machine is idle"
                        )
                    others[str(setup)] = probe
                    self.save()
                    print(f"    {left[0]} {probe.figure or 'is too slow'}", file=sys.stderr)
        return {row: probe.figure for row, probe in known().items() if probe.figure}

    @contextlib.contextmanager
    def _started(self, setup: Setup) -> Iterator[Running]:
        name = f"{SERVERS[self._server].title} ({setup})"
        print(f"Trying {name}", file=sys.stderr)
        with contextlib.closing(running := Running(self._bench, self._server, setup)):
            try:
                running.start()
                with running.turn():
                    rows.warm(running.client())
                yield running
            except FAULTS as error:
                raise UserError(f"{name} failed: {error}. Its output is in {running.log}.") from None


def _time(running: Running, row: str, others: list[Probe]) -> Probe:
    rivals = [each.seconds for each in others if row in UNCHUNKED_ROWS]
    client = running.client(PATIENCE * min(rivals)) if rivals else running.client()
    began = time.perf_counter()
    try:
        figure = float(f"{rows.ROWS[row].probe(client)[row]:.4g}")
    except UserError:
        if not rivals or time.perf_counter() - began < PATIENCE * min(rivals):
            raise
        figure = None
    return Probe(figure, time.perf_counter() - began)
