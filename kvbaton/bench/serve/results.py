"""A run's figures, and the JSON that keeps them."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from common.errors import UserError
from kvbaton.bench.serve.client import Timing
from kvbaton.files import read_text

FORMAT_VERSION = 1
GOOD_SHARE = 0.9
LEAST_WAITS = 4  # arrivals must last this many waits for a first token, or the queue may only be growing


class Slo(Struct, frozen=True):
    ttft_s: float | None = None
    itl_s: float | None = None

    def __bool__(self) -> bool:
        return bool(self.ttft_s or self.itl_s)

    def __str__(self) -> str:
        limits = {"a first token within": self.ttft_s, "no pause over": self.itl_s}
        return " and ".join(f"{text} {limit:g} s" for text, limit in limits.items() if limit)

    def met_by(self, timing: Timing) -> bool:
        return not (
            timing.error
            or (self.ttft_s and timing.ttft > self.ttft_s)
            or (self.itl_s and max(timing.gaps, default=0) > self.itl_s)
        )


class Spread(Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Run(Struct, kw_only=True):
    rate: float | None
    concurrency: int | None
    requests: int
    failed: int
    errors: dict[str, int]
    good_share: float | None  # of all requests; the figures below are of those that did not fail
    duration_s: float
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_s: float
    output_tokens_per_s: float
    ttft_ms: Spread | None
    itl_ms: Spread | None
    tpot_ms: Spread | None
    latency_ms: Spread | None
    send_delay_ms: Spread | None
    client_cores: float

    @property
    def met_targets(self) -> bool:
        return (self.good_share or 0) >= GOOD_SHARE

    @property
    def is_burst(self) -> bool:
        """Too short to show that the server keeps up: at any rate, a few requests fit in a loose target."""
        if not (self.rate and self.ttft_ms):
            return False
        return self.requests / self.rate < LEAST_WAITS * self.ttft_ms.p90 / 1000

    @property
    def is_good(self) -> bool:
        return self.met_targets and not self.is_burst


class Report(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    label: str
    model: str
    settings: dict[str, Any]
    slo: Slo
    goodput: float | None
    runs: list[Run]


def summarize(
    timings: list[Timing], slo: Slo, cpu_s: float, *, rate: float | None, concurrency: int | None
) -> Run:
    done = [each for each in timings if not each.error]
    duration = max(each.ended for each in timings) - min(each.due for each in timings)
    output_tokens = sum(each.output_tokens for each in done)
    details = [each.usage.prompt_tokens_details for each in done]
    several = [each for each in done if each.output_tokens > 1]
    return Run(
        rate=rate,
        concurrency=concurrency,
        requests=len(timings),
        failed=len(timings) - len(done),
        errors=dict(Counter(each.error for each in timings if each.error).most_common()),
        good_share=sum(map(slo.met_by, timings)) / len(timings) if slo else None,
        duration_s=duration,
        input_tokens=sum(each.usage.prompt_tokens or 0 for each in done),
        cached_tokens=sum(each.cached_tokens or 0 for each in details if each),
        output_tokens=output_tokens,
        requests_per_s=len(done) / duration,
        output_tokens_per_s=output_tokens / duration,
        ttft_ms=_spread([each.ttft for each in done]),
        itl_ms=_spread([gap for each in done for gap in each.gaps]),
        tpot_ms=_spread([sum(each.gaps) / (each.output_tokens - 1) for each in several]),
        latency_ms=_spread([each.ended - each.due for each in done]),
        send_delay_ms=_spread([each.sent - each.due for each in done]),
        client_cores=cpu_s / duration,
    )


def goodput(runs: Sequence[Run]) -> float | None:
    """The highest rate at which enough requests were good; 0 if there is none, None if none was tried."""
    tried = [run for run in runs if run.rate and run.good_share is not None]
    return max((run.rate or 0 for run in tried if run.is_good), default=0.0) if tried else None


def read_report(path: Path) -> Report:
    try:
        saved = msgspec.json.decode(read_text(path), type=dict[str, Any])
        if saved.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise UserError(
                f"{path} is in format {saved['version']!r}, and this kvbaton reads {FORMAT_VERSION}. "
                "Use the kvbaton that wrote it, or measure again."
            )
        return msgspec.convert(saved, Report)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path}: {error}. Give a file that `kvbaton bench serve --json` printed.") from None


def _spread(seconds: list[float]) -> Spread | None:
    if not seconds:
        return None
    values = np.array(seconds) * 1000
    figures = values.mean(), *np.percentile(values, [50, 90, 99, 100])
    return Spread(*(round(float(each), 3) for each in figures))
