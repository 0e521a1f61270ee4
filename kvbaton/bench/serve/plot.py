"""Several reports in one picture."""

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from kvbaton.bench.serve.results import GOOD_SHARE, Report
from kvbaton.files import save_plot


@rc_context({"text.parse_math": False})  # a label may have dollar signs
def plot(reports: list[Report], path: str) -> None:
    """Latency against throughput, and the share of good requests against the rate."""
    panels = 2 + any(report.goodput is not None for report in reports)
    figure = Figure(figsize=(4.4 * panels, 4.2), layout="constrained")
    first_token, gaps, *good = figure.subplots(1, panels)
    for place, report in enumerate(reports):
        color = f"C{place}"
        _latency(first_token, report, "ttft_ms", ("p50", "p99"), color)
        _latency(gaps, report, "itl_ms", ("p50", "p99", "max"), color)
        rated = sorted((run.rate, 100 * (run.good_share or 0)) for run in report.runs if run.rate)
        if report.goodput is not None:
            good[0].plot(*zip(*rated, strict=True), marker="o", color=color)
    first_token.set_title("First token: p50, p99 (dashed)")
    gaps.set_title("Gaps: p50, p99 (dashed), worst (dotted)")
    for axes in (first_token, gaps):
        axes.set(xlabel="output tokens/s", ylabel="ms", xlim=(0, axes.get_xlim()[1] * 1.05), yscale="log")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.5)))
    for axes in good:
        axes.axhline(100 * GOOD_SHARE, color="gray", linewidth=0.8)
        axes.set(title="Good requests", xlabel="requests/s sent", ylabel="%", xlim=(0, None), ylim=(0, 104))
    keys = [Line2D([], [], marker="o", color=f"C{place}") for place in range(len(reports))]
    labels = [f"{each.label} ({each.slo})" if each.slo else each.label for each in reports]
    figure.legend(keys, labels, loc="outside lower center", ncols=2, frameon=False)
    save_plot(figure, path)


def _latency(axes: Axes, report: Report, name: str, figures: tuple[str, ...], color: str) -> None:
    for load in ("rate", "concurrency"):
        runs = [run for run in report.runs if getattr(run, load) and getattr(run, name)]
        runs.sort(key=lambda run: getattr(run, load))
        for each, style in zip(figures, ("o-", "^--", "x:"), strict=False):
            values = [getattr(getattr(run, name), each) for run in runs]
            axes.plot([run.output_tokens_per_s for run in runs], values, style, color=color, markersize=5)
