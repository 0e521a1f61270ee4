"""From the flags to a plan."""

from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import Progress

from common.errors import UserError
from common.profile import Profile
from common.settings import BalancerSettings
from kvbaton.files import check_plot
from kvbaton.launch.serve import collect_seldom
from kvbaton.plan import profiles, report
from kvbaton.plan.flags import GPUS, MAX_REQUESTS, Gpu
from kvbaton.plan.search import Planner
from kvbaton.plan.workload import Workload, poisson
from kvbaton.traces import TraceRow, read_trace

DEFAULT_SECONDS, DEFAULT_REQUESTS = 300, range(1000, 20_001)
DEFAULT_LINK_GB_PER_S = 40.0


class PlanSettings(msgspec.Struct, frozen=True, kw_only=True):
    trace: str | None = None
    rate: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    requests: int | None = None
    ttft_slo: float
    itl_slo: float
    profile: str | None = None
    model: str | None = None
    revision: str | None = None
    gpu: str | None = None
    gpu_tflops: float | None = None
    gpu_bandwidth: float | None = None
    gpu_memory: float | None = None
    link_bandwidth: float | None = None
    tp: int | None = None
    prefill: int | None = None
    decode: int | None = None
    json: bool
    plot: str | None = None


def plan(values: dict[str, Any]) -> None:
    settings = msgspec.convert(values, PlanSettings)
    if settings.plot:
        check_plot(settings.plot)
    if settings.prefill is not None and not settings.decode:
        raise UserError("--prefill is half of a fleet to judge. Give --decode too, or neither.")
    collect_seldom()
    rows, profile = _rows(settings), _profile(settings)
    workload = Workload.of(rows, profile.page_size)
    if settings.trace and settings.rate:
        if not workload.rate:
            raise UserError("the trace's requests all come at once, so it has no rate. Leave out --rate.")
        workload = workload.faster(settings.rate / workload.rate)
    made = _plan(workload, profile, settings)
    (report.print_json if settings.json else report.print_table)(made)
    if settings.plot:
        report.plot(made, settings.plot)


def _plan(workload: Workload, profile: Profile, settings: PlanSettings) -> report.Plan:
    targets, console = (
        BalancerSettings(ttft_slo=settings.ttft_slo, itl_slo=settings.itl_slo),
        Console(stderr=True),
    )
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(workload.requests))

        def show(replay: str, arrived: int) -> None:
            if not arrived:
                progress.reset(task, description=f"replaying {replay}")
            if not (arrived or console.is_terminal):
                console.print(f"replaying {replay}")
            progress.update(task, completed=arrived)

        planner = Planner(workload, profile, targets, show)
        if settings.decode:
            fleet = settings.prefill or 0, settings.decode
            given = planner.judge(*fleet)
            return report.Plan(workload, profile, targets, {"given": given}, planner.highest_rate(*fleet))
        planner.check_reachable()
        fleets = {"split": planner.split(), "unsplit": planner.unsplit()}
    if not any(fleets.values()):
        raise UserError(
            "no fleet that was tried meets the targets. Raise --ttft-slo or --itl-slo, or use faster "
            "workers. --prefill and --decode show how far off one fleet is."
        )
    return report.Plan(workload, profile, targets, fleets)


def _rows(settings: PlanSettings) -> list[TraceRow]:
    if settings.trace:
        if settings.input_tokens or settings.output_tokens:
            raise UserError("--trace gives the lengths. Leave out --input-tokens and --output-tokens.")
        rows = read_trace(Path(settings.trace))[: settings.requests]
        if len(rows) > MAX_REQUESTS:
            raise UserError(f"{settings.trace} has over {MAX_REQUESTS:,} requests. Give --requests.")
        return rows
    if not (settings.rate and settings.input_tokens and settings.output_tokens):
        raise UserError("there is no workload. Give --trace, or --rate, --input-tokens and --output-tokens.")
    usual = min(max(int(settings.rate * DEFAULT_SECONDS), DEFAULT_REQUESTS[0]), DEFAULT_REQUESTS[-1])
    return poisson(settings.rate, settings.input_tokens, settings.output_tokens, settings.requests or usual)


def _profile(settings: PlanSettings) -> Profile:
    figures = {name: getattr(settings, f"gpu_{name}") for name in Gpu._fields}
    if settings.profile:
        if settings.model or settings.gpu or settings.tp or settings.link_bandwidth or any(figures.values()):
            raise UserError(
                "--profile gives the costs. Leave out --model, --tp, --link-bandwidth and the --gpu flags."
            )
        return profiles.read_profile(Path(settings.profile))
    if not settings.model:
        raise UserError("there are no costs to plan with. Give --profile, or --model and --gpu.")
    given = {name: value for name, value in figures.items() if value}
    if not settings.gpu and len(given) < len(figures):
        raise UserError(
            f"--model needs a GPU. Give --gpu {'|'.join(GPUS)}, "
            "or --gpu-tflops, --gpu-bandwidth and --gpu-memory."
        )
    gpu = GPUS[settings.gpu]._replace(**given) if settings.gpu else Gpu(**given)
    card = f"a GPU of {gpu.tflops:g} TFLOPS, {gpu.bandwidth:g} GB/s and {gpu.memory:g} GB"
    return profiles.estimate(
        settings.model,
        profiles.model_sizes(settings.model, settings.revision),
        settings.gpu.upper() if settings.gpu and not given else card,
        gpu,
        settings.tp or 1,
        settings.link_bandwidth or DEFAULT_LINK_GB_PER_S,
    )
