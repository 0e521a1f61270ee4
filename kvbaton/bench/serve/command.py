"""`kvbaton bench serve`: from flags to runs, and from runs to a table, JSON or a plot."""

from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from common.errors import UserError
from common.flags import Given
from kvbaton.bench.flags import MAX_IN_FLIGHT, ServeSettings
from kvbaton.bench.serve import table, workloads
from kvbaton.bench.serve.client import Client
from kvbaton.bench.serve.load import Load, warm_up
from kvbaton.bench.serve.results import Report, Run, Slo, goodput, read_report
from kvbaton.files import check_plot
from kvbaton.launch.serve import allow_open_files

MADE_UP = "input_tokens", "prefix_tokens", "prefixes", "turns"
CONFLICTS = {"trace": (*MADE_UP, "output_tokens", "prompts"), "prompts": MADE_UP}
NEEDS = {"trace_scale": "trace", "prefixes": "prefix_tokens"}
NOT_SAVED = "url", "api_key", "model", "label", "json", "compare", "plot"


def bench_serve(given: Given) -> None:
    settings = msgspec.convert(given, ServeSettings)
    _check(settings, given)
    saved = [read_report(Path(name)) for name in settings.compare]
    measured = [] if saved and "url" not in given else [_measure(settings, given)]
    if settings.json:
        print(msgspec.json.format(msgspec.json.encode(measured[0])).decode())
    else:
        for report in saved + measured:
            table.show(report)
    if settings.plot:
        from kvbaton.bench.serve.plot import plot

        plot(saved + measured, settings.plot)
    for report in measured:
        if all(run.failed == run.requests for run in report.runs):
            raise UserError(f"every request failed, as with: {next(iter(report.runs[0].errors))}")


def _check(settings: ServeSettings, given: Given) -> None:
    def flag(name: str) -> str:
        return "--" + name.replace("_", "-")

    for source, others in CONFLICTS.items():
        if source in given and (other := next((name for name in others if name in given), None)):
            raise UserError(f"{flag(source)} decides what is sent. Leave out {flag(other)}.")
    for name, needed in NEEDS.items():
        if name in given and needed not in given:
            raise UserError(f"{flag(name)} needs {flag(needed)}.")
    if settings.json and settings.compare and "url" not in given:
        raise UserError("--json prints a new measurement. Give --url, or leave out --json.")
    if settings.plot is not None:
        check_plot(settings.plot)


def _measure(settings: ServeSettings, given: Given) -> Report:
    workload, slo = _workload(settings), Slo(settings.ttft_slo, settings.itl_slo)
    client = Client(
        settings.url,
        model=settings.model,
        api_key=settings.api_key,
        chat=given.get("endpoint", "chat" if "turns" in given else settings.endpoint) == "chat",
        extra_body=settings.extra_body,
        timeout=settings.timeout,
    )
    allow_open_files(MAX_IN_FLIGHT + 100)  # or requests would fail that the server never saw
    warm_up(client)
    console = Console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2
    ) as progress:
        task = progress.add_task("", total=workload.requests)

        def advance(title: str, ended: int) -> None:
            progress.update(task, description=title, completed=ended)

        runs = _runs(Load(client, workload, slo, advance), settings)
    recorded = given | {"timeout": settings.timeout}
    return Report(
        label=given.get("label", client.address),
        model=client.model,
        settings={name: value for name, value in recorded.items() if name not in NOT_SAVED},
        slo=slo,
        goodput=goodput(runs),
        runs=runs,
    )


def _workload(settings: ServeSettings) -> workloads.Workload:
    requests, outputs, seed = settings.requests, settings.output_tokens, settings.seed
    if settings.trace is not None:
        return workloads.from_trace(Path(settings.trace), requests, settings.trace_scale)
    if settings.prompts is not None:
        return workloads.from_prompts(Path(settings.prompts), requests, outputs, seed)
    shape = {"prefix_tokens": settings.prefix_tokens, "prefixes": settings.prefixes, "turns": settings.turns}
    return workloads.made_up(requests or 100, settings.input_tokens, outputs, seed=seed, **shape)


def _runs(load: Load, settings: ServeSettings) -> list[Run]:
    if settings.rate or settings.concurrency:
        return [*map(load.in_a_loop, settings.concurrency), *map(load.at_rate, settings.rate)]
    if load.slo:
        return load.find_goodput()
    rate = load.workload.recorded_rate
    return [load.at_rate(rate) if rate else load.in_a_loop(1)]
