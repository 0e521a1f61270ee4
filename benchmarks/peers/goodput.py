"""The search for a server's goodput, one trial at a time, so that servers can take turns."""

import math
import threading
import time
from dataclasses import dataclass
from statistics import mean

from benchmarks.peers.limits import Limits, Work
from benchmarks.peers.rows import ANSWER, LONG, SHORT, Figures
from common.errors import UserError
from kvbaton.bench.serve.client import Client, Timing
from kvbaton.bench.serve.results import GOOD_SHARE, LEAST_WAITS, Slo
from kvbaton.bench.serve.workloads import made_up

INPUTS = SHORT, SHORT, SHORT, LONG
LEAST_REQUESTS = 20
POLL_S = 0.1
SHARE_OF_ARITHMETIC = 0.7
# Every server is tried on one ladder of rates, so that both targets are rungs: twice a rate, and rung 0.
RUNGS_TO_DOUBLE = 8
LOWEST_RUNG = -6 * RUNGS_TO_DOUBLE  # a server that fails here has a goodput of 0


def target_rate(work: Work, limits: Limits) -> float:
    """The requests a second that take SHARE_OF_ARITHMETIC."""
    return SHARE_OF_ARITHMETIC * limits.flops_per_s / mean(work.flops(size, ANSWER) for size in INPUTS)


def estimate(figures: Figures) -> float | None:
    """Where to start: a request costs one of the `loop` row's, and the rest of its prompt."""
    if not {"loop", "prompt"} <= figures.keys():
        return None
    return 1 / (ANSWER / figures["loop"] + (mean(INPUTS) - SHORT) / figures["prompt"])


@dataclass
class Search:
    """Strides away from its first rung until one rate is good and one is bad, then closes in."""

    unit: float  # the rate of rung 0
    rung: int  # the next to try
    good: float = -math.inf
    bad: float = math.inf
    stride: int = 1

    @classmethod
    def near(cls, rate: float, unit: float) -> "Search":
        return cls(unit, max(LOWEST_RUNG, round(RUNGS_TO_DOUBLE * math.log2(rate / unit))))

    @property
    def rate(self) -> float:
        return self._rate(self.rung)

    @property
    def settled(self) -> bool:
        return self.bad - self.good == 1 or self.bad == LOWEST_RUNG

    @property
    def figures(self) -> Figures:
        """The highest rate that was good and, once one was bad, the highest that may be."""
        if self.bad == math.inf:
            return {"goodput": self._rate(self.good)}
        at_most = 0 if self.bad == LOWEST_RUNG else self._rate(self.bad - 1)
        return {"goodput": self._rate(self.good), "goodput_at_most": at_most}

    def note(self, was_good: bool) -> None:
        self.good, self.bad = (self.rung, self.bad) if was_good else (self.good, self.rung)
        if math.isfinite(self.bad - self.good):
            self.rung = int(self.good + self.bad) // 2
        else:
            self.rung = max(LOWEST_RUNG, self.rung + (self.stride if was_good else -self.stride))
            self.stride *= 2

    def _rate(self, rung: float) -> float:
        return self.unit * math.pow(2, rung / RUNGS_TO_DOUBLE)


def trial(client: Client, slo: Slo, rate: float) -> bool:
    """Whether enough requests are good at this rate. It hangs up on them as soon as they cannot be."""
    # With arrivals that last this long, no queue that only grows can pass for a good run.
    count = max(LEAST_REQUESTS, math.ceil(rate * LEAST_WAITS * (slo.ttft_s or 0)))
    workload = made_up(count, [(size, size) for size in INPUTS], [(ANSWER, ANSWER)])
    spare = count - math.ceil(GOOD_SHARE * count)
    timings, threads = list[Timing](), list[threading.Thread]()

    def hopeless() -> bool:
        return sum(_has_missed(each, slo) for each in timings) > spare

    def wait_until(due: float) -> None:
        """Or until no request is under way, since the time in which the server has none shows nothing."""
        while (left := due - time.perf_counter()) > 0 and not all(each.ended for each in timings):
            if hopeless():
                return
            time.sleep(min(left, POLL_S))

    began = time.perf_counter()
    for start, [turn] in zip(workload.starts, workload.chats(), strict=True):
        wait_until(began + start / rate)
        if hopeless():
            break
        began = min(began, time.perf_counter() - start / rate)
        timings.append(timing := Timing(began + start / rate))
        threads.append(threading.Thread(target=client.send, args=([turn.text], ANSWER, timing), daemon=True))
        threads[-1].start()
    wait_until(math.inf)
    was_good, errors = not hopeless(), [each.error for each in timings if each.error]
    for timing in timings:
        timing.wanted = False
    for thread in threads:
        thread.join()
    if len(errors) > spare:  # a broken server must not look like a slow one
        raise UserError(f"{len(errors)} requests failed, as with: {errors[0]}")
    return was_good


def _has_missed(timing: Timing, slo: Slo) -> bool:
    if timing.chunks or timing.error:
        return not slo.met_by(timing)
    return time.perf_counter() - timing.due > (slo.ttft_s or math.inf)
