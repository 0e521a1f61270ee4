"""`kvbaton bench serve`: from flags to runs, and from runs to a table, JSON or a plot."""

import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from common.errors import UserError
from kvbaton.bench.flags import DEFAULT_URL, MAX_IN_FLIGHT
from kvbaton.bench.serve import table, workloads
from kvbaton.bench.serve.client import Client
from kvbaton.bench.serve.load import Load, warm_up
from kvbaton.bench.serve.results import Report, Run, Slo, goodput, read_report
from kvbaton.files import check_plot

MADE_UP = "input_tokens", "prefix_tokens", "prefixes", "turns"
CONFLICTS = {"trace": (*MADE_UP, "output_tokens", "prompts"), "prompts": MADE_UP}
NEEDS = {"trace_scale": "trace", "prefixes": "prefix_tokens"}
NOT_SAVED = "url", "api_key", "model", "label", "json", "compare", "plot"


def bench_serve(values: dict[str, Any]) -> None:
    _check(values)
    saved = [read_report(Path(name)) for name in values.get("compare", ())]
    measured = [] if saved and "url" not in values else [_measure(values)]
    if values["json"]:
        print(msgspec.json.format(msgspec.json.encode(measured[0])).decode())
    else:
        for report in saved + measured:
            table.show(report)
    if "plot" in values:
        from kvbaton.bench.serve.plot import plot

        plot(saved + measured, values["plot"])
    for report in measured:
        if all(run.failed == run.requests for run in report.runs):
            raise UserError(f"every request failed, as with: {next(iter(report.runs[0].errors))}")


def _check(values: dict[str, Any]) -> None:
    def flag(name: str) -> str:
        return "--" + name.replace("_", "-")

    for source, others in CONFLICTS.items():
        if source in values and (other := next((name for name in others if name in values), None)):
            raise UserError(f"{flag(source)} decides what is sent. Leave out {flag(other)}.")
    for name, needed in NEEDS.items():
        if name in values and needed not in values:
            raise UserError(f"{flag(name)} needs {flag(needed)}.")
    if values["json"] and "compare" in values and "url" not in values:
        raise UserError("--json prints a new measurement. Give --url, or leave out --json.")
    if "plot" in values:
        check_plot(values["plot"])


def _measure(values: dict[str, Any]) -> Report:
    workload, slo = _workload(values), Slo(values.get("ttft_slo"), values.get("itl_slo"))
    client = Client(
        values.get("url", DEFAULT_URL),
        model=values.get("model"),
        api_key=values.get("api_key"),
        chat=values.get("endpoint", "chat" if "turns" in values else "completions") == "chat",
        extra_body=values.get("extra_body"),
        timeout=values["timeout"],
    )
    _allow_connections()
    warm_up(client)
    console = Console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2
    ) as progress:
        task = progress.add_task("", total=workload.requests)

        def advance(title: str, ended: int) -> None:
            progress.update(task, description=title, completed=ended)

        runs = list(_runs(Load(client, workload, slo, advance), values))
    return Report(
        label=values.get("label", client.address),
        model=client.model,
        settings={name: value for name, value in values.items() if name not in NOT_SAVED},
        slo=slo,
        goodput=goodput(runs),
        runs=runs,
    )


def _workload(values: dict[str, Any]) -> workloads.Workload:
    requests, seed = values.get("requests"), values.get("seed", 0)
    outputs = values.get("output_tokens", [(64, 64)])
    if "trace" in values:
        return workloads.from_trace(Path(values["trace"]), requests, values.get("trace_scale", 1))
    if "prompts" in values:
        return workloads.from_prompts(Path(values["prompts"]), requests, outputs, seed)
    shape = {name: values[name] for name in ("prefix_tokens", "prefixes", "turns") if name in values}
    inputs = values.get("input_tokens", [(128, 128)])
    return workloads.made_up(requests or 100, inputs, outputs, seed=seed, **shape)


def _runs(load: Load, values: dict[str, Any]) -> Iterator[Run]:
    if "rate" in values or "concurrency" in values:
        yield from map(load.in_a_loop, values.get("concurrency", ()))
        yield from map(load.at_rate, values.get("rate", ()))
    elif load.slo:
        yield from load.find_goodput()
    elif load.workload.recorded_rate:
        yield load.at_rate(load.workload.recorded_rate)
    else:
        yield load.in_a_loop(1)


def _allow_connections() -> None:
    """The usual limit of 1,024 open files would fail requests that the server never saw."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_IN_FLIGHT + 100
    if 0 <= allowed < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if most < 0 else min(wanted, most), most))
