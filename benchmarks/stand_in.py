"""The `kvbaton` command, with a model that costs nothing: it writes made-up words at a fixed pace."""

import os
import time

from engine.runner.checksums import Checker
from engine.runner.runner import Runner
from engine.scheduler.step import Result, Sample, Span
from kvbaton.cli.main import main

STEP_S = float(os.environ["STAND_IN_STEP_S"])
CATCH_UP_S = 0.5  # the clients take its core for a while, which must not lower the pace that it offers
WORDS = range(1000, 40_000, 7)
due = 0.0


def run(_: Runner, spans: list[Span], ahead: list[Span] | None = None) -> list[Result]:
    global due
    if len(spans) > 1:  # a lone request is there to be timed
        due = max(due + STEP_S, time.monotonic() - CATCH_UP_S)
        time.sleep(max(0, due - time.monotonic()))
    return [Result([Sample(WORDS[span.tokens[-1] * 31 % len(WORDS)])] * len(span.draws)) for span in spans]


async def parts(_: Checker, pages: list[int]) -> list[int]:
    """Its steps write no KV, and give no checksums."""
    return [0] * len(pages)


Checker.parts = parts  # type: ignore[assignment]
Runner.run = run  # type: ignore[assignment]
main()
