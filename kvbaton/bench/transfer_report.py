"""The transfer benchmark's results as a table, JSON or a plot."""

from collections import defaultdict

import msgspec
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kvbaton.files import save_plot
from kvtransfer.bench.reader import Result

FORMAT_VERSION = 1
SPEED = "page", "total", "at once", "GB/s", "limit", "of limit"
COST = "p50 ms", "p99 ms", "cores: reader", "source"


def show(results: list[Result], left_out: dict[str, str], *, as_json: bool) -> None:
    if as_json:
        report = {"version": FORMAT_VERSION, "results": results, "left_out": left_out}
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
        return
    numbers = (Column(name, justify="right") for name in SPEED + COST)
    table = Table("path", *numbers, "limit is", "bytes", box=None, pad_edge=False)
    for result in results:
        cost = result.p50_ms, result.p99_ms, result.reader_cores, result.source_cores
        table.add_row(
            Text(" ".join([result.path, *result.cards])),
            _size(result.page_bytes),
            _size(result.total_bytes),
            str(result.concurrency),
            f"{result.gb_per_s:.3g}",
            f"{result.limit_gb_per_s:.3g}",
            f"{result.gb_per_s / result.limit_gb_per_s:.0%}",
            *(f"{value:.2f}" for value in cost),
            result.limit,
            "right" if result.verified else "WRONG",
        )
    if results:
        Console(width=1000).print(table)
        for reason in left_out.values():
            print(f"left out {reason}")


def show_handoffs(results: list[Result], model: str, page_size: int) -> None:
    print(f"\nA handoff of {model}, if none of it overlaps prefill:")
    for result in results:
        tokens = result.total_bytes // result.page_bytes * page_size
        company = f", {result.concurrency} at once" if result.concurrency > 1 else ""
        size = _size(result.total_bytes)
        print(f"  {tokens:,} tokens are {size}: {result.p50_ms:.1f} ms over {result.path}{company}")


def plot(results: list[Result], path: str) -> None:
    """A panel for each path: bandwidth against page size, with its limit dashed."""
    from matplotlib.figure import Figure

    panels: defaultdict[str, defaultdict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in sorted(results, key=lambda result: result.page_bytes):
        # Whole pages make one swept size differ a little from page size to page size.
        total = _size(1 << round(result.total_bytes * 1.5).bit_length() - 1)
        panels[result.path][f"about {total}, {result.concurrency} at once"].append(result)
    figure = Figure(figsize=(1 + 3.6 * len(panels), 4), layout="constrained")
    for place, (name, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), place)
        for label, line in lines.items():
            pages = [_size(result.page_bytes) for result in line]
            [drawn] = axes.plot(pages, [result.gb_per_s for result in line], marker="o", label=label)
            limits = [result.limit_gb_per_s for result in line]
            axes.plot(pages, limits, marker="_", linestyle="--", linewidth=0.8, color=drawn.get_color())
        axes.set(title=f"{name} (dashed: {line[0].limit})", xlabel="page", ylabel="GB/s", ylim=(0, None))
        axes.legend(fontsize="small")
    save_plot(figure, path)


def _size(count: int) -> str:
    power = min((count.bit_length() - 1) // 10, 3)
    return f"{count / (1 << 10 * power):.4g} {['B', 'KiB', 'MiB', 'GiB'][power]}"
