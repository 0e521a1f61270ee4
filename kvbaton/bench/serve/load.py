"""When requests are sent: at a rate, by clients in a loop, or in a search for the highest good rate."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from common.errors import UserError
from kvbaton.bench.flags import MAX_IN_FLIGHT
from kvbaton.bench.serve.client import Client, Timing
from kvbaton.bench.serve.results import GOOD_SHARE, Run, Slo, summarize
from kvbaton.bench.serve.workloads import Chat, Workload, words

PROBE_CHATS = 4
PRECISION = 1.1  # a search ends when the good rate and the bad one are within this factor
MAX_HALVINGS = 4


def warm_up(client: Client) -> None:
    client.send([words(8)], 4, timing := Timing(time.perf_counter()))
    if timing.error:
        raise UserError(
            f"a first short request to {client.address} failed ({timing.error}). "
            "Check --url, --api-key, --model and --endpoint."
        )


@dataclass
class Load:
    client: Client
    workload: Workload
    slo: Slo = Slo()  # noqa: RUF009
    on_progress: Callable[[str, int], None] = lambda title, ended: None

    def in_a_loop(self, concurrency: int, *, chats: int | None = None) -> Run:
        return self._run(None, concurrency, chats, math.inf)

    def at_rate(self, rate: float, *, give_up: bool = False) -> Run:
        """With `give_up`, sending stops once so many have missed that the rate cannot be good."""
        spare = self.workload.requests - math.ceil(GOOD_SHARE * self.workload.requests)
        return self._run(rate, None, None, spare if give_up else math.inf)

    def find_goodput(self) -> list[Run]:
        start = self.workload.recorded_rate or self.in_a_loop(1, chats=PROBE_CHATS).requests_per_s or 1
        # Beyond this, the whole run arrives in the time of one request, and a rate means nothing.
        highest = start * self.workload.requests
        return search(lambda rate: self.at_rate(rate, give_up=True), start / 2**MAX_HALVINGS, start, highest)

    def _run(self, rate: float | None, concurrency: int | None, chats: int | None, spare: float) -> Run:
        title = f"{rate:g} a second" if rate else f"{concurrency} at once"
        timings, missed = list[Timing](), list[Timing]()
        free = threading.Semaphore(places := concurrency or MAX_IN_FLIGHT)

        def note(timing: Timing) -> None:
            timings.append(timing)
            if not self.slo.met_by(timing):
                missed.append(timing)
            self.on_progress(title, len(timings))

        def converse(chat: Chat, due: float) -> None:
            try:
                self._converse(chat, due, note)
            finally:
                free.release()

        self.on_progress(title, 0)
        cpu, began = time.process_time(), time.perf_counter()
        for start, chat in islice(zip(self.workload.starts, self.workload.chats(), strict=True), chats):
            free.acquire()
            # At a rate the clock runs from when a request was due, so that falling behind hides nothing.
            due = began + start / rate if rate else time.perf_counter()
            time.sleep(max(0, due - time.perf_counter()))
            if len(missed) > spare:
                free.release()
                break
            try:
                threading.Thread(target=converse, args=(chat, due), daemon=True).start()
            except RuntimeError:
                raise UserError("this machine allows no more threads. Lower the load.") from None
        for _ in range(places):
            free.acquire()
        return summarize(timings, self.slo, time.process_time() - cpu, rate=rate, concurrency=concurrency)

    def _converse(self, chat: Chat, due: float, note: Callable[[Timing], None]) -> None:
        conversation, failed = list[str](), False
        for turn in chat:
            if failed:
                timing = Timing(due, due, due, error="an earlier turn of its chat failed")
            else:
                conversation.append(turn.text)
                conversation.append(self.client.send(conversation, turn.output_tokens, timing := Timing(due)))
            due, failed = timing.ended, bool(timing.error)
            note(timing)


def search(run_at: Callable[[float], Run], lowest: float, start: float, highest: float) -> list[Run]:
    """Doubles or halves the rate until one is good and one is bad, then closes in."""
    runs, rate, good, bad = [], start, 0.0, math.inf
    while lowest <= rate <= highest and bad > good * PRECISION:
        runs.append(run_at(float(f"{rate:.3g}")))
        good, bad = (rate, bad) if runs[-1].is_good else (good, rate)
        rate = good * 2 if bad == math.inf else math.sqrt(good * bad) or bad / 2
    return sorted(runs, key=lambda run: run.rate or 0)
