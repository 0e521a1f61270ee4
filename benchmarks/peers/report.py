"""The comparison as Markdown tables, and as a plot."""

import math
from pathlib import Path

from benchmarks.peers.launch import MOST_DISTURBANCE
from benchmarks.peers.record import Record
from benchmarks.peers.rows import LONG
from benchmarks.peers.setups import OURS, SERVERS
from benchmarks.peers.targets import LINES, Span, best, ceilings, spans, verdicts


def table(record: Record) -> str:
    parts = _figures(record), _targets(record), _setups(record), "\n".join(_notes(record))
    return "\n\n".join(filter(None, parts)) + "\n"


def plot(record: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = {figure: values for figure in LINES if (values := spans(record, figure))}
    servers = _servers(record)
    titles = [SERVERS[name].title for name in servers]
    colors = ["C0" if name.startswith("kvbaton") else "darkgray" for name in servers]
    picture = Figure(figsize=(13, 2.1 * math.ceil(len(shown) / 3)), layout="constrained")
    for place, (figure, values) in enumerate(shown.items(), 1):
        axes, line = picture.add_subplot(math.ceil(len(shown) / 3), 3, place), LINES[figure]
        lengths = [values[name].low if name in values else 0 for name in servers]
        labels = [_span(values[name]) if name in values else "not measured" for name in servers]
        axes.bar_label(axes.barh(titles, lengths, color=colors), labels, padding=3)
        axes.set_title(f"{line.title} ({'more' if line.more_is_better else 'less'} is better)", size="medium")
        axes.set(xticks=[], xlim=(0, 1.2 * max(lengths) or 1))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    picture.savefig(path, dpi=80)


def _figures(record: Record) -> str:
    servers, limits = _servers(record), ceilings(record)
    rows = [
        ["", *(SERVERS[name].title for name in servers), "the limit"],
        ["---", *["--:"] * (len(servers) + 1)],
    ]
    for figure, line in LINES.items():
        if values := spans(record, figure):
            cells = [_span(values[name]) if name in values else "-" for name in servers]
            rows.append([line.title, *cells, _number(limits[figure]) if figure in limits else ""])
    return markdown(rows)


def _targets(record: Record) -> str:
    rows = [[SERVERS[OURS].title, "divided by", "ratio", "target", ""], ["---", "---", "--:", "--:", "---"]]
    for each in verdicts(record):
        line = LINES[each.figure]
        target = f"{'≥' if line.more_is_better else '≤'} {each.target:.3g}"
        rows.append([line.title, each.against, _span(each.ratio), target, each.outcome])
    return markdown(rows)


def _setups(record: Record) -> str:
    tuned = [name for name in _servers(record) if SERVERS[name].tuned]
    rows = [["setup", *(SERVERS[name].title for name in tuned)], ["---"] * (len(tuned) + 1)]
    for figure, line in LINES.items():
        if line.of_peer and (counted := best(record, figure)).keys() & tuned:
            rows.append([line.title, *(counted[name].setup if name in counted else "-" for name in tuned)])
    return markdown(rows)


def _notes(record: Record) -> list[str]:
    conditions, measurements, limits, work = (
        record.conditions,
        record.measurements,
        record.limits,
        record.work,
    )
    dates = ", ".join(sorted({each.date for each in measurements}))
    runs = "one run" if record.runs == 1 else f"{record.runs} runs"
    notes = [
        f"{conditions.model} on {len(conditions.cores)} cores of {conditions.processor}, in {runs}; {dates}.",
        f"Versions: {', '.join(dict.fromkeys(each.version for each in measurements))}.",
        f"A good request has {conditions.slo}.",
    ]
    if limits and work:
        notes += [
            f"The cores read {limits.bytes_per_s / 1e9:.1f} GB/s, and a token reads "
            f"{work.weight_bytes / 1e6:,.0f} MB.",
            f"They multiply {limits.flops_per_s / 1e9:,.0f} GFLOP/s in {limits.arithmetic}, and a "
            f"token of the long prompt takes {work.flops(LONG, 1) / LONG / 1e6:,.0f} MFLOP.",
        ]
    if any(low != high for low, high in spans(record, "goodput").values()):
        notes.append("A range is a search that ran out of time. Raise --minutes to narrow it.")
    for each in measurements:
        name = f"{SERVERS[each.server].title} ({each.setup})"
        if each.error:
            notes.append(f"{name} failed.")
        if (share := each.figures.get("disturbance", 0)) > MOST_DISTURBANCE:
            notes.append(f"Other programs took {share:.0%} of the cores from {name}. Measure it again.")
    return notes


def _servers(record: Record) -> list[str]:
    return [name for name in SERVERS if any(each.server == name for each in record.measurements)]


def markdown(rows: list[list[str]]) -> str:
    """Nothing, if it has only its two rows of heading."""
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) if len(rows) > 2 else ""


def _span(span: Span) -> str:
    if span.low == span.high:
        return _number(span.low)
    if span.high == math.inf:
        return f"{_number(span.low)} or more"
    return f"{_number(span.low)} to {_number(span.high)}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
