"""A workload through the real dispatcher, router and cores, on a simulated clock."""

import random
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import Any

from common.messages import PING_EVERY_S, FromWorker, Job, RoleName
from common.profile import Profile
from common.settings import BalancerSettings
from engine.scheduler.sequence import Sequence
from kvbaton.plan.worker import Worker
from kvbaton.plan.workload import Request, Workload
from loadbalancer.dispatch.dispatcher import Deliver, Dispatcher, GiveUp, Send
from loadbalancer.errors import ApiError
from loadbalancer.routing import fleet

PROGRESS_EVERY = 100  # requests

Event = tuple[Callable[..., None], tuple[Any, ...]]


@dataclass(slots=True)
class Record:
    """One request, as its client would see it."""

    request: Request
    first: float | None = None  # the times of its first token and its latest
    last: float = 0.0
    pause: float = 0.0  # the longest
    finished: bool = False
    missed: bool = False  # a target, or it failed


class _Dispatcher(Dispatcher):
    def skip(self, request: str, attempt: int, tokens: int) -> None:
        if flight := self._current(request, attempt):
            flight.output += [0] * tokens


class Replay:
    def __init__(
        self, workload: Workload, profile: Profile, prefill: int, decode: int, settings: BalancerSettings
    ) -> None:
        self.settings, self.now = settings, 0.0
        self.records = [Record(request) for request in workload.requests]
        self.missed = 0
        self.pulled_by_second = Counter[int]()  # tokens
        self.dispatcher = _Dispatcher.of(settings, "lb", random.Random(0))
        self.workers: dict[str, Worker] = {}
        self._soon: deque[Event] = deque()  # messages, which take no time
        self._later: list[tuple[float, int, Event]] = []
        self._order = count()
        self._arrived, self._ticking = 0, False
        fleets: dict[RoleName, int] = {"prefill": prefill, "decode": decode}
        for role, size in fleets.items():
            for name in (f"{role}-{number}" for number in range(size)):
                worker = self.workers[name] = Worker(
                    self, name, role, getattr(profile, role), workload.page_size
                )
                self.dispatcher.worker_joined(fleet.Worker(worker.info, worker.status()))
        self._fingerprint = worker.info.fingerprint.digest()

    def run(
        self, most_missed: float = float("inf"), progress: Callable[[int], None] | None = None
    ) -> "Replay":
        """It stops early once more requests than that have missed. `progress` hears how many have come."""
        self._progress = progress
        self.at(0.0, self._arrive)
        soon, later = self._soon, self._later
        while (soon or later) and self.missed <= most_missed:
            if soon:
                action, arguments = soon.popleft()
            else:
                self.now, _, (action, arguments) = heappop(later)
            action(*arguments)
        return self

    # For workers

    def soon(self, action: Callable[..., None], *arguments: Any) -> None:
        self._soon.append((action, arguments))

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        heappush(self._later, (max(time, self.now), next(self._order), (action, arguments)))

    def names(self, request: str) -> list[int]:
        return self.records[int(request)].request.names

    def pulled(self, tokens: int) -> None:
        self.pulled_by_second[int(self.now)] += tokens

    def sampled(self, sequence: Sequence, tokens: int, each: float) -> None:
        """The last of them now, and the others `each` apart. Only that last goes to the dispatcher."""
        record, first = self.records[int(sequence.job.id)], self.now - (tokens - 1) * each
        if record.first is None:
            record.first = first
        else:
            record.pause = max(record.pause, first - record.last, each)
        record.last = self.now
        if record.pause > self.settings.itl_slo or record.first - record.request.at > self.settings.ttft_slo:
            self._miss(record)
        if tokens > 1:
            self.dispatcher.skip(sequence.job.id, sequence.attempt, tokens - 1)

    def from_worker(self, name: str, message: FromWorker) -> None:
        self.dispatcher.receive(self.dispatcher.router.workers[name], message)
        self._act()

    # The load balancer

    def _arrive(self) -> None:
        if not self._ticking:
            self._ticking = True
            self.at(self.now, self._tick)
        record = self.records[self._arrived]
        job = Job(str(self._arrived), [0] * record.request.input_tokens, record.request.output_tokens)
        try:
            self.dispatcher.start(job, self._fingerprint, names=record.request.names)
        except ApiError:
            self._miss(record)
        self._act()
        self._arrived += 1
        if self._arrived < len(self.records):
            self.at(self.records[self._arrived].request.at, self._arrive)
        if self._progress and not self._arrived % PROGRESS_EVERY:
            self._progress(self._arrived)

    def _tick(self) -> None:
        """Idle workers and idle hours cost nothing."""
        self._ticking = False
        for name, worker in self.workers.items():
            if worker.has_news:
                self._ticking = True
                self.dispatcher.ping(self.dispatcher.router.workers[name])
                self._act()
                self.soon(worker.tick)
        self.dispatcher.tick(self.now)
        self._act()
        if self._ticking:
            self.at(self.now + PING_EVERY_S, self._tick)

    def _act(self) -> None:
        for action in self.dispatcher.take_actions():
            match action:
                case Deliver():
                    if action.finish:
                        self.records[int(action.request)].finished = True
                case Send(worker, message):
                    self.soon(self.workers[worker].from_balancer, message)
                case GiveUp(request):
                    self._miss(self.records[int(request)])

    def _miss(self, record: Record) -> None:
        self.missed += not record.missed
        record.missed = True
