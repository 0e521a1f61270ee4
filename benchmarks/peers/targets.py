"""What `kvbaton up` must reach on each row, and whether a record shows that it does."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.peers import goodput
from benchmarks.peers.record import Measurement, Record
from benchmarks.peers.rows import LONG
from benchmarks.peers.setups import OURS, PEERS, SERVERS, UNSPLIT, Setup

SHARE_OF_LIMIT = 0.8
OF_UNSPLIT = 0.95
PROCESS_MB = 430  # beside its weights and its KV
ROUNDING = 1.001  # figures are saved with four digits


class Line(NamedTuple):
    title: str
    more_is_better: bool
    of_peer: float | None = None  # the target, as a multiple of the better peer


LINES = {
    "stream": Line("one stream, tokens/s", True, 1.25),
    "prompt": Line("a 1,024-token prompt, tokens/s", True, 1.3),
    "loop": Line("16 clients in a loop, tokens/s", True, 1.8),
    "pause": Line("longest pause as a long prompt arrives, ms", False, 0.25),
    "pause_ttft": Line("that prompt's first token, ms", False, 1.0),
    "goodput": Line("goodput, requests/s", True, 2.0),
    "start_s": Line("start-up, s", False),
    "memory_mb": Line("memory, MB", False),
    "process_mb": Line("largest process, MB", False),
}


class Span(NamedTuple):
    """A figure. Its ends differ only for a goodput whose search ran out of time."""

    low: float
    high: float

    def over(self, other: "Span") -> "Span":
        return Span(_divide(self.low, other.high), _divide(self.high, other.low))


class Verdict(NamedTuple):
    figure: str
    against: str
    ratio: Span
    target: float
    outcome: str  # met, missed, or open if the figures allow both


def best(record: Record, figure: str) -> dict[str, Measurement]:
    """For each server that has the figure, the setup that counts."""
    # A setup that ran only a light row has touched little of its memory.
    highest = LINES[figure].more_is_better or figure.endswith("_mb")
    having = [each for each in record.measurements if figure in each.figures]
    ranked = sorted(having, key=lambda each: each.figures[figure], reverse=not highest)
    return {each.server: each for each in ranked}


def spans(record: Record, figure: str) -> dict[str, Span]:
    found = {}
    for server, each in best(record, figure).items():
        low = each.figures[figure]
        found[server] = Span(
            low, each.figures.get("goodput_at_most", math.inf) if figure == "goodput" else low
        )
    return found


def ceilings(record: Record) -> dict[str, float]:
    """The figure of a server that used all of the machine's bandwidth, or all of its arithmetic."""
    if not (record.limits and record.work):
        return {}
    return {
        "stream": record.limits.bytes_per_s / record.work.weight_bytes,
        "prompt": record.limits.flops_per_s * LONG / record.work.flops(LONG, 1),
        "goodput": goodput.target_rate(record.work, record.limits) / goodput.SHARE_OF_ARITHMETIC,
    }


def verdicts(record: Record) -> Iterator[Verdict]:
    """Of every target whose figures were measured."""
    for figure, line in LINES.items():
        if OURS in (values := spans(record, figure)) and line.of_peer:
            yield from _judge_row(figure, line.of_peer, values, ceilings(record).get(figure))
    if record.work and (largest := spans(record, "process_mb").get(OURS)):
        allowed = PROCESS_MB + (record.work.weight_bytes + Setup().kv_bytes(record.work)) / 1e6
        against = f"its weights, its KV and {PROCESS_MB} MB"
        yield _judge("process_mb", against, largest, Span(allowed, allowed), 1)


def _judge_row(
    figure: str, of_peer: float, values: dict[str, Span], ceiling: float | None
) -> Iterator[Verdict]:
    ours, more, found = values[OURS], LINES[figure].more_is_better, []
    if peers := [name for name in PEERS if name in values]:
        better = Span(*map(max if more else min, zip(*(values[name] for name in peers), strict=True)))
        against = "the better peer" if len(peers) == len(PEERS) else f"{SERVERS[peers[0]].title} only"
        found.append(_judge(figure, against, ours, better, of_peer))
    if ceiling:
        against = "the measured bandwidth" if figure == "stream" else "the measured arithmetic"
        share = goodput.SHARE_OF_ARITHMETIC if figure == "goodput" else SHARE_OF_LIMIT
        found.append(_judge(figure, against, ours, Span(ceiling, ceiling), share))
    if figure == "goodput" and any(each.outcome == "met" for each in found):  # the lower of the two binds
        found = [each if each.outcome == "met" else each._replace(outcome="not needed") for each in found]
    yield from found
    if UNSPLIT in values:
        target = OF_UNSPLIT if more else 1 / OF_UNSPLIT
        yield _judge(figure, SERVERS[UNSPLIT].title, ours, values[UNSPLIT], target)


def _judge(figure: str, against: str, ours: Span, theirs: Span, target: float) -> Verdict:
    ratio, more = ours.over(theirs), LINES[figure].more_is_better
    met = [end * ROUNDING >= target if more else end <= target * ROUNDING for end in ratio]
    return Verdict(figure, against, ratio, target, "met" if all(met) else "open" if any(met) else "missed")


def _divide(ours: float, theirs: float) -> float:
    """A goodput of 0 beats nothing, not even another."""
    return ours / theirs if theirs else ours and math.inf
