"""Results as text."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kvbaton.bench.serve.results import GOOD_SHARE, Report, Run, Spread

COLUMNS = [
    *("requests", "failed", "req/s", "in", "cached", "out", "out tok/s"),
    *("first token\nms: p50", "p99", "worst", "gaps\nms: p50", "p99", "worst"),
]
MAX_CAUSES = 5
BUSY_CORES = 0.5


def show(report: Report) -> None:
    console = Console(width=1000, highlight=False)
    names = [*COLUMNS, "good"] if report.slo else COLUMNS
    table = Table("load", *(Column(name, justify="right") for name in names), box=None, pad_edge=False)
    for run in report.runs:
        table.add_row(*_cells(run))
    console.print(Text(f"{report.label}: {report.model}", "bold"))
    console.print(table)
    for note in _notes(report):
        console.print(Text(note), soft_wrap=True)


def _cells(run: Run) -> Iterator[str]:
    done = max(1, run.requests - run.failed)
    yield f"{run.rate:.4g}/s" if run.rate else f"{run.concurrency} at once"
    yield from (str(run.requests), str(run.failed), f"{run.requests_per_s:.2f}")
    yield from (f"{total / done:,.0f}" for total in (run.input_tokens, run.cached_tokens, run.output_tokens))
    yield f"{run.output_tokens_per_s:,.1f}"
    yield from _percentiles(run.ttft_ms) + _percentiles(run.itl_ms)
    if run.good_share is not None:
        yield f"{run.good_share:.1%}"


def _percentiles(spread: Spread | None) -> list[str]:
    return [f"{each:,.1f}" for each in (spread.p50, spread.p99, spread.max)] if spread else ["-"] * 3


def _notes(report: Report) -> Iterator[str]:
    causes = sum((Counter(run.errors) for run in report.runs), Counter[str]())
    for cause, count in causes.most_common(MAX_CAUSES):
        yield f"{count} failed: {cause}"
    if len(causes) > MAX_CAUSES:
        yield f"--json lists {len(causes) - MAX_CAUSES} more causes."
    if (cores := max((run.client_cores for run in report.runs), default=0)) > BUSY_CORES:
        yield f"This client used {cores:.0%} of a core, and may have slowed the figures."
    if report.goodput is None:
        return
    meeting = f"{GOOD_SHARE:.0%} of requests had {report.slo}"
    above = [run for run in report.runs if (run.rate or 0) > report.goodput]
    if above and (nearest := min(above, key=lambda run: run.rate or 0)).met_targets:
        yield (
            f"Goodput: at least {report.goodput:g} requests/s. At {nearest.rate:g} a second {meeting}, "
            "but the run was too short to show that the server keeps up. Raise --requests."
        )
    elif not report.goodput:
        yield f"Goodput: 0. At no rate that was tried {meeting}."
    elif above:
        yield f"Goodput: {report.goodput:g} requests/s, the highest rate at which {meeting}."
    else:
        yield f"Goodput: at least {report.goodput:g} requests/s, the highest tried. There {meeting}."
