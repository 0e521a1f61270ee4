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
from common.messages import Status
from common.settings import WorkerSettings
from common.tasks import Background, race
from common.telemetry.timeline import trace
from engine.runner.runner import Runner
from engine.scheduler.actions import Abort, Action, Compile, Disconnect, Entered, Retire, Tell
from engine.scheduler.core import TICK_S, Core, Incoming
from engine.scheduler.cost_fit import CostFit, shape_of
from engine.scheduler.sequence import Sequence, State
from engine.scheduler.step import Result, Step
from engine.worker.followers import Followers
from engine.worker.grammar_store import GrammarStore
from engine.worker.mover import Mover
from engine.worker.rank_messages import Exposed, RankStep
from engine.worker.source_links import SourceLinks
from engine.worker.telemetry import Telemetry
from kvtransfer.holds import Expose, Reply
from kvtransfer.protocol import Closed, ToReceiver
from kvtransfer.pulls import Ask, Corrupted, Read

log = logging.getLogger(__name__)


class Ranks(NamedTuple):
    """What carries the core's decisions out."""

    runner: Runner
    step_thread: Executor
    mover: Mover
    followers: Followers
    grammars: Grammars


class Shell:
    def __init__(
        self, settings: WorkerSettings, core: Core, ranks: Ranks, control: Listener, telemetry: Telemetry
    ) -> None:
        self._settings, self._core, self._ranks = settings, core, ranks
        self._control, self._telemetry, self._tasks = control, telemetry, Background()
        secret = settings.cluster_secret
        self._sources = SourceLinks(
            ranks.mover, ranks.followers, secret, self._tasks, self._from_source, core.source_lost
        )
        self._cost_fit, self._changed, self._drained = CostFit(), asyncio.Event(), asyncio.Event()
        self._grammars = GrammarStore(
            ranks.grammars, lambda: {each.job.grammar for each in core.roster.sequences.values()}
        )

    async def run(self) -> None:
        try:
            await race(self._control.serve(self._receive), self._steps(), self._ticks(), self._tasks.watch())
        finally:
            self._control.close()  # load balancers see this at once, and send the work elsewhere

    async def drain(self) -> None:
        log.info("draining %d requests", len(self._core.roster.sequences))
        self._core.drain()
        self._react()
        await self._drained.wait()

    # Events

    async def _steps(self) -> None:
        scheduler = self._core.scheduler
        while True:
            self._changed.clear()
            if step := scheduler.next_step(began := monotonic()):
                # Started before the last step's tokens are sent, so that the device does not wait for that.
                running = self._start(step)
                self._act()
                shape = shape_of(step.spans)
                scheduler.step_ended(await running, monotonic())
                self._cost_fit.stepped(shape, monotonic() - began)
            else:
                self._act()
                await self._changed.wait()

    def _start(self, step: Step) -> asyncio.Future[list[Result]]:
        for spans in (step.ahead,) if step.was_ahead else (step.spans, step.ahead):
            if spans and self._ranks.followers.count:
                self._ranks.followers.tell(RankStep.of(spans))
        return asyncio.get_running_loop().run_in_executor(self._ranks.step_thread, self._step, step)

    def _step(self, step: Step) -> list[Result]:
        started = monotonic()
        results = self._ranks.runner.run(step.spans, step.ahead)
        self._telemetry.steps.observe(monotonic() - started)
        trace("step", started, sequences=len(step.spans))
        return results

    async def _ticks(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._core.tick(monotonic())
            self._react()

    def _receive(self, link: bytes, message: Incoming) -> None:
        self._core.receive(link, message, monotonic())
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
            self._cost_fit.pulled(len(read.local) * self._core.roster.page_size, monotonic() - started)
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

    async def _retire(self, error: str) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.drain(), self._settings.drain_timeout)
        raise UserError(error)

    # Actions

    def _react(self) -> None:
        self._act()
        self._changed.set()

    def _act(self) -> None:
        while actions := self._core.take_actions():
            for action in actions:
                self._do(action)
        if self._core.drained():
            self._drained.set()

    def _do(self, action: Action) -> None:
        match action:
            case Tell(link, message):
                if isinstance(message, Status):
                    message = replace(message, paths=self._sources.paths, costs=self._cost_fit.costs())
                    self._telemetry.status(message)
                if not self._control.send(link, message):
                    self._core.balancer_lost(link)
                    self._changed.set()
            case Entered():
                self._telemetry.entered(action)
            case Reply(link, reply):
                self._control.send(link, reply)
            case Ask(source, asked):
                try:
                    self._sources.send(self._core.life.sources[source].peer, asked)
                except ConnectionError as error:
                    self._core.ask_failed(action, str(error), monotonic())
                    self._changed.set()
            case Read():
                self._tasks.start(self._read(action))
            case Expose(pages, change):
                self._sources.tell_ranks(Exposed(pages, change))
            case Disconnect(source):
                self._sources.disconnect(source)
            case Corrupted():
                self._sources.corrupted(action)
            case Compile(sequence):
                self._tasks.start(self._compile(sequence))
            case Retire(reason):
                self._tasks.start(self._retire(reason))
            case Abort(reason):
                raise UserError(reason)
