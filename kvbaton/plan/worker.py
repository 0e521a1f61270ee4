"""A worker in a replay: a real core, on a device that only takes time.

An hour of traffic has millions of decode steps, nearly all like the one before. So while nothing joins or
leaves a batch, one scheduled step stands for a run of them.
"""

import math
from typing import TYPE_CHECKING

from msgspec.structs import replace

from common.cache_key import CacheKey
from common.fingerprint import Fingerprint, KVFingerprint, TextFingerprint
from common.messages import Job, Migrate, Peer, RoleName, Status, Submit, ToWorker, WorkerInfo
from common.profile import WorkerProfile
from decode.role import DecodeRole
from engine.scheduler.clients import Tell
from engine.scheduler.core import Core
from engine.scheduler.cost_fit import shape_of
from engine.scheduler.intake import Identity, Intake
from engine.scheduler.prompt import Prompt
from engine.scheduler.roster import Capacity
from engine.scheduler.step import Outcome, Sample, Span
from kvtransfer.holds import Reply
from kvtransfer.protocol import Limits, ToReceiver, ToSource
from kvtransfer.pulls import Ask, Read
from prefill.role import PrefillRole

if TYPE_CHECKING:
    from kvbaton.plan.replay import Replay

LONGEST_RUN_S = 0.5
BALANCER = b"lb"


class _Intake(Intake):
    """Every token is 0, and a prompt's pages have the names that the workload gives them."""

    names: list[int]  # of the prompt that is being submitted

    def _knows(self, prompt: Prompt, others: list[int]) -> bool:
        return True

    def _prompt(self, job: Job) -> Prompt:
        return Prompt(job.prompt, CacheKey(self._identity.kv), (name.to_bytes(8) for name in self.names))


class _Core(Core):
    def make_room(self, steps: int) -> bool:
        """Gives each sequence of the step the pages for that many, if all can have them."""
        roster = self.roster
        lacking = [(each, roster.pages_for(each.length + steps - 1) - len(each.pages)) for each in self.step]
        pages = roster.pool.reserve([], sum(count for _, count in lacking if count > 0))
        for sequence, count in lacking if pages else ():
            sequence.pages.extend(pages.pop() for _ in range(count) if pages)
        return pages is not None

    def skip(self, steps: int) -> None:
        for sequence in self.step:
            self.counters.context_tokens += steps * sequence.length
            sequence.output += [0] * steps
            sequence.length += steps
            sequence.computed += steps
        self.counters.tokens_generated += steps * len(self.step)


class Worker:
    def __init__(
        self, replay: "Replay", name: str, role: RoleName, profile: WorkerProfile, page_size: int
    ) -> None:
        self._replay, self._costs, self._link = replay, profile.costs, name.encode()
        fingerprint, pages = (
            Fingerprint(KVFingerprint("", "", "", page_size, ""), TextFingerprint("", "")),
            max(1, profile.pool_tokens // page_size),
        )
        self.info = info = WorkerInfo(
            peer=Peer(name, "", []), role=role, pid=0, model="", fingerprint=fingerprint, vocab_size=1,
            max_model_len=profile.max_model_len, pool_tokens=pages * page_size, chunk_size=profile.chunk_size,
            max_running=profile.max_running, max_queued=replay.settings.max_queued_requests, device="",
            kernels="", kv_bytes_per_token=0, paths=[], networks=frozenset(["wire"]),
        )  # fmt: skip
        capacity = Capacity(pages, page_size, info.max_tokens, profile.chunk_size, profile.max_running)
        identity = Identity(name, fingerprint.digest(), info.vocab_size, 0, fingerprint.kv)
        self.core = _Core(identity, capacity, [PrefillRole(), DecodeRole()], role, Limits())
        self.core.intake = self._intake = _Intake(identity, capacity)
        self.has_news = True  # that a status would show
        self._wire_free = 0.0
        self._spans: list[Span] = []
        # The run under way: when it began, how long each step is, and how many there are.
        self._began, self._each, self._steps = 0.0, 0.0, 0

    def status(self) -> Status:
        return replace(self.core.status(BALANCER), costs=self._costs)

    def from_balancer(self, message: ToWorker) -> None:
        if isinstance(message, Submit):
            self._intake.names = self._replay.names(message.job.id)
        self.core.from_balancer(BALANCER, message, self._replay.now)
        self._react(interrupt=isinstance(message, Migrate))

    def from_receiver(self, link: bytes, message: ToSource) -> None:
        self.core.from_receiver(link, message, self._replay.now)
        self._react()

    def from_source(self, message: ToReceiver) -> None:
        self.core.from_source(message, self._replay.now)
        self._react()

    def tick(self) -> None:
        self.core.tick(self._replay.now)
        self._react()
        self.has_news = bool(self.core.roster.sequences or self.core.draining)

    def _read_ended(self, read: Read) -> None:
        self.core.read_ended(read, [read.checksums], self._replay.now)
        self._react()

    def _react(self, *, interrupt: bool = False) -> None:
        replay, roster = self._replay, self.core.roster
        self.has_news = True
        if not self._spans:
            self._begin_run()
        elif self._steps > 1 and (interrupt or roster.waiting or len(roster.running) != len(self._spans)):
            steps = max(1, math.ceil((replay.now - self._began) / self._each))
            if steps < self._steps:
                self._end_after(steps)
        for action in self.core.take_actions():
            match action:
                case Tell(_, message):
                    told = replace(message, costs=self._costs) if isinstance(message, Status) else message
                    replay.soon(replay.from_worker, self.info.peer.id, told)
                case Ask(source, asked):
                    replay.soon(replay.workers[source].from_receiver, self._link, asked)
                case Reply(link, reply):
                    replay.soon(replay.workers[link.decode()].from_source, reply)
                case Read():
                    tokens = len(action.local) * roster.capacity.page_size
                    self._wire_free = max(self._wire_free, replay.now) + tokens * self._costs.pulled_token
                    replay.at(self._wire_free + self._costs.pull, self._read_ended, action)
                    replay.pulled(tokens)

    def _begin_run(self) -> None:
        core = self.core
        self._spans = core.schedule(self._replay.now) if core.roster.sequences else []
        if not self._spans:
            return
        shape, steps = shape_of(self._spans), 1
        self._began, self._each = self._replay.now, self._costs.of_step(shape)
        if not shape.prompt_tokens and all(
            each.pending == 1 and each.generated and not each.hand_off for each in core.step
        ):
            steps = min(each.job.max_tokens - each.generated for each in core.step)
            steps = max(1, min(steps, int(LONGEST_RUN_S / self._each)))
            while steps > 1 and not core.make_room(steps):
                steps //= 2
            self._each += self._costs.context_token * shape.streams * (steps - 1) / 2
        self._end_after(steps)

    def _end_after(self, steps: int) -> None:
        self._steps = steps
        self._replay.at(self._began + steps * self._each, self._end_run, self._spans, steps)

    def _end_run(self, spans: list[Span], steps: int) -> None:
        if spans is not self._spans or steps != self._steps:  # it was cut short
            return
        core, drawn = self.core, 0
        for sequence, span in zip(core.step, spans, strict=True):
            if span.draws:
                drawn += 1
                self._replay.sampled(sequence, steps, self._each)
        if steps > 1:
            core.skip(steps - 1)
        self._spans = []
        core.apply(Outcome([Sample(0)] * drawn), self._replay.now)
        self._react()
