"""The I/O around a worker's core.

The core lives on the event loop, and each step runs on a thread of its own. So a step never waits on a
socket or a transfer, and pings, renewals and releases are answered in the middle of a long one.
"""

import asyncio
import contextlib
import logging
from concurrent.futures import Executor
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from common.errors import UserError
from common.grammar import GrammarError, Grammars
from common.links import Listener
from common.messages import (
    Decode,
    Describe,
    Description,
    Prefill,
    PrefixFetch,
    Status,
    Submit,
    ToWorker,
    Unified,
    WorkerInfo,
)
from common.settings import WorkerSettings
from common.tasks import Background, race
from common.telemetry.timeline import trace
from engine.runner.runner import Runner
from engine.scheduler.actions import Compile, Entered
from engine.scheduler.clients import Tell
from engine.scheduler.core import Core
from engine.scheduler.cost_fit import CostFit, shape_of
from engine.scheduler.sequence import Sequence, State
from engine.scheduler.step import Outcome, Span
from engine.worker.followers import Followers
from engine.worker.grammar_store import GrammarStore
from engine.worker.mover import Mover
from engine.worker.rank_messages import Exposed, Step
from engine.worker.source_links import SourceLinks
from engine.worker.telemetry import Telemetry
from kvtransfer.holds import Expose, Reply
from kvtransfer.protocol import Claim, ClaimPrefix, Closed, Release, ToReceiver, ToSource
from kvtransfer.pulls import Ask, Corrupted, Read

log = logging.getLogger(__name__)

TICK_S = 0.5
DRAIN_POLL_S = 0.05
MAX_STUCK_SHARE = 0.5

Incoming = Describe | ToWorker | ToSource


class Ranks(NamedTuple):
    """What carries the core's decisions out."""

    runner: Runner
    step_thread: Executor
    mover: Mover
    followers: Followers
    grammars: Grammars


class StepLoop:
    def __init__(
        self,
        settings: WorkerSettings,
        info: WorkerInfo,
        core: Core,
        ranks: Ranks,
        control: Listener,
        telemetry: Telemetry,
    ) -> None:
        self._settings, self._info, self._core, self._ranks = settings, info, core, ranks
        self._control, self._telemetry = control, telemetry
        self._tasks = Background()
        self._sources = SourceLinks(
            ranks.mover, ranks.followers, settings.cluster_secret, self._tasks, self._from_source
        )
        self._cost_fit = CostFit()
        self._changed = asyncio.Event()
        self._step_age: float | None = None
        self._grammars = GrammarStore(
            ranks.grammars, lambda: {each.job.grammar for each in core.roster.sequences.values()}
        )

    async def run(self) -> None:
        try:
            await race(
                self._control.serve(self._from_control),
                self._steps(),
                self._ticks(),
                self._guard_quarantine(),
                self._tasks.watch(),
            )
        finally:
            self._control.close()  # load balancers see this at once, and send the work elsewhere

    async def drain(self) -> None:
        log.info("draining %d requests", len(self._core.roster.sequences))
        self._core.drain()
        self._react()
        while not self._core.drained():
            await asyncio.sleep(DRAIN_POLL_S)

    async def _steps(self) -> None:
        loop, core, ranks = asyncio.get_running_loop(), self._core, self._ranks
        ahead: list[Span] = []
        while True:
            self._changed.clear()
            began = monotonic()
            spans = ahead or self._share(core.schedule(began))
            ahead = self._share(core.schedule_ahead(began)) if ranks.runner.runs_ahead else []
            # Started before the last step's tokens are sent, so that the device does not wait for that.
            step = loop.run_in_executor(ranks.step_thread, self._step, spans, ahead) if spans else None
            self._step_age = 0 if step else None
            self._act()
            if step:
                shape = shape_of(spans)
                core.apply(await step, monotonic())
                self._cost_fit.stepped(shape, monotonic() - began)
            else:
                await self._changed.wait()

    def _share(self, spans: list[Span]) -> list[Span]:
        if spans and self._ranks.followers.count:
            self._ranks.followers.tell(Step.of(spans))
        return spans

    def _step(self, spans: list[Span], ahead: list[Span]) -> Outcome:
        started = monotonic()
        outcome = self._ranks.runner.run(spans, ahead)
        self._telemetry.steps.observe(monotonic() - started)
        trace("step", started, sequences=len(spans))
        return outcome

    async def _ticks(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._sources.prune(self._core.loans.needs)
            self._core.tick(monotonic())
            self._react()
            if self._step_age is None:
                continue
            # Counted in ticks, so that a pause of the whole process is not blamed on the step.
            if self._step_age >= self._settings.watchdog_timeout:
                raise UserError(
                    f"a step has not ended in {self._step_age:g} s. Check the device and restart, "
                    "or raise --watchdog-timeout if steps really take that long."
                )
            self._step_age += TICK_S

    async def _guard_quarantine(self) -> None:
        core = self._core
        while core.pulls.stuck_pages(monotonic()) <= MAX_STUCK_SHARE * core.roster.pool.total:
            await asyncio.sleep(10 * TICK_S)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.drain(), self._settings.drain_timeout)
        raise UserError(
            "reads that never ended have most of the KV pool in quarantine. "
            "Restart this worker, and check the network to its peers."
        )

    def _from_control(self, link: bytes, message: Incoming) -> None:
        match message:
            case Describe():
                self._control.send(link, Description(replace(self._info, role=self._core.role.name)))
            case Claim() | ClaimPrefix() | Release():
                self._core.from_receiver(link, message, monotonic())
            case Submit(task=Decode(source)):
                try:
                    self._sources.connect(source)
                except ConnectionError as error:
                    self._core.refuse(link, message, str(error))
                else:
                    self._core.from_balancer(link, message, monotonic())
            case Submit(task=Prefill(PrefixFetch(source)) | Unified(PrefixFetch(source))):
                try:
                    self._sources.connect(source)
                except ConnectionError:
                    message = replace(
                        message,
                        task=type(message.task)(),  # type: ignore[call-arg]
                    )
                self._core.from_balancer(link, message, monotonic())
            case _:
                self._core.from_balancer(link, message, monotonic())
        self._react()

    def _from_source(self, message: ToReceiver) -> None:
        self._core.from_source(message, monotonic())
        if isinstance(message, Closed) and message.unbroken:
            trace("committed", monotonic())
        self._react()

    async def _read(self, read: Read) -> None:
        started, connected = monotonic(), read.source in self._sources.paths
        reads, result = await self._sources.read(read)
        trace("read", started, pages=len(read.local))
        if connected and not isinstance(result, str):
            self._cost_fit.pulled(
                len(read.local) * self._info.fingerprint.kv.page_size, monotonic() - started
            )
        self._core.read_ended(read, result, monotonic())
        self._react()
        self._telemetry.carried(reads)

    async def _compile(self, sequence: Sequence) -> None:
        try:
            grammar = await self._grammars.compiled(sequence.job, lambda: sequence.state is not State.ENDED)
        except GrammarError as error:
            self._core.compiled(sequence, None, str(error))
        else:
            self._core.compiled(sequence, grammar, None)
        self._react()

    def _react(self) -> None:
        self._act()
        self._changed.set()

    def _act(self) -> None:
        gone = set()
        for action in self._core.take_actions():
            match action:
                case Tell(link, message):
                    if isinstance(message, Status):
                        message = replace(message, paths=self._sources.paths, costs=self._cost_fit.costs())
                        self._telemetry.serves_as(message.role)
                        self._telemetry.avoids(message.failing)
                    if not self._control.send(link, message):
                        gone.add(link)
                case Reply(link, reply):
                    self._control.send(link, reply)
                case Ask():
                    self._sources.ask(action)
                case Read():
                    self._tasks.start(self._read(action))
                case Expose(pages, change):
                    self._ranks.mover.expose(pages, change)
                    self._ranks.followers.tell(Exposed(pages, change))
                case Corrupted():
                    self._sources.corrupted(action)
                case Compile(sequence):
                    self._tasks.start(self._compile(sequence))
                case Entered():
                    self._telemetry.entered(action)
        for link in gone:
            self._core.balancer_lost(link)
            self._react()
