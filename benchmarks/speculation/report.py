"""The results as Markdown tables."""

import statistics
from collections.abc import Iterator

from benchmarks.peers.launch import MOST_DISTURBANCE
from benchmarks.peers.report import markdown
from benchmarks.peers.setups import SERVERS
from benchmarks.speculation.ratios import paired, rate
from benchmarks.speculation.record import Record, Result, Series
from benchmarks.speculation.rows import ROWS, Row


def table(record: Record) -> str:
    results = [(row, record.rows[name]) for name, row in ROWS.items() if name in record.rows]
    speeds = [["", "server", "setup", "tokens/s", "first token, ms", "drafted", "accepted"]]
    speeds.append(["---"] * 3 + ["--:"] * 4)
    ratios = [["", "divided by", "ratio", "95% interval", "target", ""], ["---"] * 2 + ["--:"] * 3 + ["---"]]
    for row, result in results:
        speeds += ([row.title, *_speed(each)] for each in result.series)
        ratios += ([row.title, *each] for each in _ratios(row, result))
    notes = [f"- {row.title.capitalize()}: {' '.join(_notes(result))}" for row, result in results]
    versions = dict.fromkeys(each.version for _, result in results for each in result.series)
    parts = markdown(speeds), markdown(ratios), "\n".join(notes), f"Versions: {', '.join(versions)}."
    return "\n\n".join(filter(None, parts)) + "\n"


def _speed(series: Series) -> list[str]:
    names, samples, drafts = [SERVERS[series.server].title, series.setup], series.samples, series.drafts
    if series.error:
        return [*names, "failed", "", "", ""]
    first_token_ms = 1000 * statistics.median(each.first_token_s for each in samples)
    counts = [f"{drafts.tokens_drafted:,}", f"{drafts.tokens_accepted:,}"] if drafts else ["", ""]
    return [*names, f"{rate(samples):.1f}", f"{first_token_ms:,.0f}", *counts]


def _ratios(row: Row, result: Result) -> Iterator[list[str]]:
    rivals: list[tuple[str, Series, float | None]] = [("off", result.off, row.of_off)]
    if peers := [each for each in result.peers if not each.error]:
        best = max(peers, key=lambda each: rate(each.samples))
        title, alone = SERVERS[best.server].title, len({each.server for each in peers}) == 1
        rivals.append((f"{title} only" if alone else f"the better peer, {title}", best, row.of_peer))
    for title, rival, target in rivals:
        if not (result.on.error or rival.error):
            ratio = paired(result.on.samples, rival.samples)
            verdict = [f"≥ {target:g}", ratio.outcome(target)] if target else ["", ""]
            yield [title, f"{ratio.value:.3f}", f"{ratio.low:.3f} to {ratio.high:.3f}", *verdict]


def _notes(result: Result) -> Iterator[str]:
    count = len(result.off.samples)
    yield f"{result.model} on {len(result.cores)} cores of {result.processor}; {result.date}."
    samples, copied = result.off.samples, statistics.fmean(each.copied for each in result.off.samples)
    yield f"The answers had {sum(each.tokens for each in samples):,} timed tokens, {copied:.0%} copied text."
    if result.changed:
        yield f"**Speculation changed kvbaton's text in {len(result.changed)} of {count} samples.**"
    else:
        yield f"kvbaton gave the same text with and without speculation in all {count} samples."
    for each in result.series:
        name = f"{SERVERS[each.server].title} ({each.setup})"
        if each.error:
            yield f"{name} failed: {each.error}."
        elif each.disturbance > MOST_DISTURBANCE:
            yield f"Other programs took {each.disturbance:.0%} of the cores from {name}. Measure it again."
