"""A worker in a replay: a real core, on a device that only takes time.

An hour of traffic has millions of decode steps, nearly all like the one before. So while nothing joins or
leaves a batch, one scheduled step stands for a run of them.
"""

import math
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from common.cache_key import CacheKey
from common.costs import Costs
from common.messages import Description, FromWorker, Job, WorkerInfo
from engine.scheduler.cost_fit import shape_of
from engine.scheduler.prompt import Prompt
from engine.scheduler.sequence import Destination, Sequence
from engine.scheduler.step import STREAM, Result, Sample, Step
from kvbaton.plan.workload import Workload
from kvbaton.sim.clock import Clock
from kvbaton.sim.worker import VirtualWorker
from kvtransfer.protocol import ToReceiver
from kvtransfer.pulls import Ask, Read

LONGEST_RUN_S = 0.5
SAMPLED, NOTHING = Result([Sample(0)]), Result()


@dataclass
class Surroundings:
    """What the workers of a replay share. Messages take no time."""

    workload: Workload
    clock: Clock
    to_balancer: Callable[[str, FromWorker], None]
    sampled: Callable[[Sequence, int, float], None]  # that many tokens, that far apart, and the last just now
    workers: dict[str, "TimedWorker"] = field(default_factory=dict)
    pulled_by_second: Counter[int] = field(default_factory=Counter)  # tokens

    def prompt(self, job: Job, key: CacheKey) -> Prompt:
        """Every token is 0, and its pages have the names that the workload gives them."""
        prompt = Prompt(job, key)
        prompt.names = [name.to_bytes(8) for name in self.workload.requests[int(job.id)].names]
        prompt.distinct = array("I", [0])
        return prompt


@dataclass(eq=False)
class _Run:
    began: float
    each: float  # seconds
    steps: int


class TimedWorker(VirtualWorker):
    def __init__(self, around: Surroundings, info: WorkerInfo, costs: Costs) -> None:
        super().__init__(around.clock, info, costs, make_prompt=around.prompt)
        self.has_news = True  # that a status would show
        self._around, self._roster, self._wire_free = around, self.core.roster, 0.0
        self._run: _Run | None = None

    def tell(self, link: bytes, message: FromWorker | Description) -> bool:
        self.clock.after(0, self._around.to_balancer, self.info.peer.id, message)
        return True

    def reply(self, link: bytes, message: ToReceiver) -> None:
        self.clock.after(0, self._around.workers[link.decode()].from_source, message)

    def ask(self, ask: Ask) -> None:
        self.clock.after(
            0, self._around.workers[ask.source].from_link, self.info.peer.id.encode(), ask.message
        )

    def read(self, read: Read) -> None:
        now, tokens = self.clock.now, len(read.local) * self._roster.page_size
        self._wire_free = max(self._wire_free, now) + tokens * self.costs.pulled_token
        self._around.pulled_by_second[int(now)] += tokens
        self.clock.after(self._wire_free + self.costs.pull - now, self.read_ended, read, [read.checksums])

    def tick(self) -> None:
        super().tick()
        self.has_news = bool(self._roster.sequences)

    def react(self) -> None:
        run, roster, self.has_news = self._run, self._roster, True
        if (
            run
            and run.steps > 1
            and (roster.waiting or len(roster.running) != len(roster.step) or self._migrates())
        ):
            steps = max(1, math.ceil((self.clock.now - run.began) / run.each))
            if steps < run.steps:
                self._begin(_Run(run.began, run.each, steps))
        super().react()

    def run(self, step: Step) -> None:
        shape, steps = shape_of(step.spans), 1
        each = self.costs.of_step(shape)
        if not shape.prompt_tokens and all(span.kind is STREAM for span in step.spans):
            steps = min(sequence.job.max_tokens - sequence.generated for sequence in self._roster.step)
            steps = max(1, min(steps, int(LONGEST_RUN_S / each)))
            while steps > 1 and not self._make_room(steps):
                steps //= 2
            each += self.costs.context_token * shape.streams * (steps - 1) / 2
        self._begin(_Run(self.clock.now, each, steps))

    def _migrates(self) -> bool:
        return bool(self.core.draining_to) and any(
            each.destination is Destination.MIGRATE for each in self._roster.step
        )

    def _make_room(self, steps: int) -> bool:
        """Gives each sequence of the step the pages for that many, if all can have them."""
        roster = self._roster
        lacking = [
            (each, roster.pages_for(each.length + steps - 1) - len(each.pages)) for each in roster.step
        ]
        pages = roster.pool.reserve([], sum(count for _, count in lacking if count > 0))
        for sequence, count in lacking if pages else ():
            sequence.pages.extend(pages.pop() for _ in range(count) if pages)
        return pages is not None

    def _begin(self, run: _Run) -> None:
        self._run = run
        self.clock.after(max(0, run.began + run.steps * run.each - self.clock.now), self._end, run)

    def _end(self, run: _Run) -> None:
        if run is not self._run:  # it was cut short
            return
        step, counters, skipped, self._run = self._roster.step, self.core.counters, run.steps - 1, None
        for sequence, span in step.items():
            if span.draws:
                self._around.sampled(sequence, run.steps, run.each)
            if skipped:
                counters.tokens_generated += skipped
                counters.context_tokens += skipped * sequence.length
                sequence.output += [0] * skipped
                sequence.length += skipped
                sequence.computed += skipped
                step[sequence] = sequence.span(1)
        self.step_ended([SAMPLED if span.draws else NOTHING for span in step.values()])
