"""A worker process: a real core, and what engine/worker/loop.py and engine/worker/sources.py do around it."""

from dataclasses import dataclass

from msgspec.structs import replace

from common.messages import CacheChanges, Flush, Peer, Status, Submit, WorkerInfo
from decode.role import DecodeRole
from engine.scheduler.actions import Compile, Entered
from engine.scheduler.clients import Tell
from engine.scheduler.core import Core
from engine.scheduler.intake import Identity
from engine.scheduler.roster import Capacity
from engine.scheduler.step import Outcome
from kvtransfer.holds import Expose, Reply
from kvtransfer.protocol import Claim, ClaimPrefix, Closed, Offer, Release
from kvtransfer.pulls import Ask, Corrupted, Read
from prefill.role import PrefillRole
from tests.simulator.clock import Actor
from tests.simulator.model import FINGERPRINT, PAGE, VOCABULARY, Memory
from tests.simulator.network import End, Process
from tests.simulator.transfer import Transfer

TICK_S = 0.5
DRAIN_POLL_S = 0.05
MAX_STUCK_SHARE = 0.5


def info(name, role, tokens, fingerprint=FINGERPRINT, networks=("tcp",), address="", **changes):
    fields = {"model": "model", "max_model_len": 10_000, "max_running": 256, "max_queued": 1024}
    fields |= {"chunk_size": 512, "kv_bytes_per_token": 1} | changes
    return WorkerInfo(
        Peer(name, address, [b""]), role, pid=0, fingerprint=fingerprint, vocab_size=VOCABULARY,
        pool_tokens=tokens, device="cpu", kernels="torch", paths=list(networks), networks=frozenset(networks),
        **fields,
    )  # fmt: skip


@dataclass
class _Source:
    address: str
    end: End | None = None
    broke: bool = False
    was_read: bool = False
    sending: bool = False


class Node(Process):
    def __init__(self, world, address, name, pages, fingerprint=FINGERPRINT, **changes):
        super().__init__(world, name)
        conditions, role = world.conditions, "prefill" if address.startswith("p") else "decode"
        capacity = Capacity(pages, PAGE, pages * PAGE, conditions.chunk, conditions.max_running)
        self.info = info(
            name, role, pages * PAGE, fingerprint, address=address, chunk_size=conditions.chunk,
            max_running=conditions.max_running, max_queued=conditions.max_queued, **changes,
        )  # fmt: skip
        roles = [PrefillRole(), DecodeRole()]
        self.core = Core(
            Identity(name, fingerprint.digest(), VOCABULARY, 1, fingerprint.kv),
            capacity,
            roles,
            role,
            conditions.limits,
        )
        self.counters, self.roster, self.pool = self.core.counters, self.core.roster, self.core.roster.pool
        self.memory, self.device = Memory(pages), Actor(self.clock, f"{name} gpu")
        self.stepping = []  # the sequences of the step under way
        self._ahead, self._drawn = [], []  # the next step's spans, and the last one's samples
        self.steps = []  # the sizes of every step's spans
        self.misreports = False  # it leaves out its evictions, so indexes go stale
        self.transfers = []  # its reads under way
        self.broken_paths = {}  # by source: what goes wrong with every read from it
        self._flushed = 0.0  # when the last flush that it has heard of was asked for
        self._links, self._sources = {}, {}
        self._traced = set()  # the sequences that telemetry has a span open for
        self._unchecked = False
        self.after(self.clock.rng.uniform(0, TICK_S), self._tick)

    def drain(self):
        """SIGTERM."""
        if not self.core.draining:
            self.note("DRAINS")
            self.core.drain()
            self._react()
            self._leave_if_drained(self.clock.now + self.world.conditions.drain_timeout)

    def exit(self, why):
        if self.alive:
            self.check()
            super().exit(why)
            self.world.exited(self)

    def check(self):
        """Each page has one owner, and only pages that have one are on offer."""
        owners = {*self.roster.sequences.values(), *self.stepping, *self.core.ahead}
        owned = [page for sequence in owners for page in sequence.pages]
        loans = self.core.loans
        owned += [page for pages in loans.lent.values() for page in pages]
        owned += [page for loan in loans.borrowed.values() for page in loan.pages]
        unfilled = [page for each in owners for page in each.pages[each.named :]]
        unfilled += [page for loan in loans.borrowed.values() for page in loan.pages[loan.first :]]
        borrowed = [each.borrowed for each in owners if each.borrowed is not None]
        self.pool.check(owned + borrowed, unfilled)
        assert {page for page, holds in enumerate(self.memory.exposed) if holds} <= {*owned}
        if len(self.world.balancers) == 1:  # another's request may cross the flush on its way to the source
            cached = (self.pool.find([name])[0] for name in self.pool.names)
            assert all(self.memory.born[page] >= self._flushed for page in cached), "a flush missed a page"
        self._unchecked = False

    def leftovers(self):
        core, pages = self.core, self.pool.counts()
        found = {
            "sequences": list(self.roster.sequences),
            "pages in use": pages.in_use,
            "pages in quarantine": pages.quarantined,
            "pages on offer": sum(self.memory.exposed),
            "holds": len(core.holds),
            "pulls": [name for name in self._sources if core.loans.needs(name)],
            "open spans": len(self._traced),
            "a drain": core.draining or core.becoming,
            "loans": [*core.loans.lent, *core.loans.borrowed],
            "prompts": len(core.intake.kept),
            "expected pages": len(self.roster._expected),
        }
        return {what: value for what, value in found.items() if value}

    # Events

    def accept(self, end):
        self._links[end.name] = end

    def broken(self, end):
        for source in self._sources.values():
            source.broke |= source.end is end

    def receive(self, end, message):
        core, now = self.core, self.clock.now
        match message:
            case Offer() | Closed():
                core.from_source(message, now)
            case Claim() | ClaimPrefix() | Release():
                core.from_receiver(end.name, message, now)
            case _:
                if isinstance(message, Submit) and (
                    peer := getattr(getattr(message.task, "fetch", message.task), "source", None)
                ):
                    self._sources.setdefault(peer.id, _Source(peer.control))
                if isinstance(message, Flush):
                    self._flushed = end.far.flushes.popleft()
                core.from_balancer(end.name, message, now)
        self._react()

    def read_ended(self, read, error):
        self.note("ends", read, error or "")
        self._sources[read.source].was_read = True
        quarantined = self.pool.counts().quarantined
        self.core.read_ended(read, error or [list(map(self.memory.checksum, read.local))], self.clock.now)
        self.clock.seen["quarantine"] += self.pool.counts().quarantined < quarantined
        self._react()

    def _compiled(self, sequence):
        self.core.compiled(sequence, None, None)
        self._react()

    def _tick(self):
        for name, source in list(self._sources.items()):
            sending, source.sending = source.sending, False
            if not (sending or self.core.loans.needs(name)) and (source.broke or not source.was_read):
                del self._sources[name]
                if source.end:
                    source.end.close()
        self.core.tick(self.clock.now)
        self._react()
        if self._unchecked:
            self.check()
        if self.core.pulls.stuck_pages(self.clock.now) > MAX_STUCK_SHARE * self.pool.total:
            self.clock.seen["quarantine over its bound"] += not self.core.draining
            self.drain()
        self.after(TICK_S, self._tick)

    def _leave_if_drained(self, deadline):
        if self.core.drained():
            self.exit("drained")
        elif self.clock.now > deadline:
            self.world.harm("drain timeout", self.name)
            self.exit("out of time")
        else:
            self.after(DRAIN_POLL_S, self._leave_if_drained, deadline)

    def _step_ended(self, spans):
        outcome = Outcome([], [], {})
        for sequence, span in zip(self.stepping, spans, strict=True):
            request = self.world.requests[sequence.job.id]
            self.note("computes", sequence.job.id, f"[{span.start}:{span.end}] in", *span.pages)
            if request.poison:
                self.world.kill(self)
                return
            if span.tokens[0] < 0:
                span = span._replace(tokens=[self._drawn[~span.tokens[0]].token])
                self.clock.seen["step ahead" if sequence.pending else "step past a stream's end"] += 1
            self.clock.seen["copied page"] += span.copy is not None
            samples, scores, checksums = self.memory.compute(span, request.truth, self.clock.now)
            outcome.samples.extend(samples)
            outcome.scores.extend(scores)
            outcome.checksums.update(checksums)
        self.stepping, self._drawn = [], outcome.samples
        self.core.apply(outcome, self.clock.now)
        self._react()

    # Actions

    def _react(self):
        core, now = self.core, self.clock.now
        if not self.stepping and (spans := self._ahead or (self.roster.sequences and core.schedule(now))):
            self._ahead = core.schedule_ahead(now) if self.world.conditions.runs_ahead else []
            self.stepping, self._unchecked = list(self.core.step), True
            self.clock.seen["paced prompt"] += sum(core.step.values()) < self.info.chunk_size and any(
                count < each.pending for each, count in core.step.items()
            )
            self.steps.append([len(span.tokens) for span in spans])
            self.device.after(
                self.clock.about(self.world.conditions.step), self.do, self._step_ended, [spans]
            )
        gone = []
        for action in self.core.take_actions():
            match action:
                case Tell(link, message):
                    if not self._links[link].send(self._as_told(message)):
                        gone.append(link)
                case Entered():
                    self.note(action.job.id, "enters", action.phase, action.error or "")
                    (self._traced.add if action.phase else self._traced.remove)(action.key)
                    self._unchecked = True
                case Reply(link, message):
                    self._check_reply(message)
                    self._links[link].send(message)
                case Ask(source, message):
                    self._ask(self._sources[source], message)
                case Read():
                    Transfer(self, self.world.incarnations[action.source], action)
                case Expose(pages, change):
                    self.memory.expose(pages, change)
                case Corrupted(source):
                    assert (self, source) in self.world.corrupted, "a sound page is reported as corrupted"
                    self.clock.seen["checksum failure"] += 1
                case Compile(sequence):
                    self.after(self.clock.about(self.world.conditions.step), self._compiled, sequence)
                case _:
                    raise AssertionError(f"the simulator does not know {action}")
        for link in gone:
            self.core.balancer_lost(link)
            self._react()

    def _as_told(self, message):
        if isinstance(message, Status):
            self.clock.seen["failing pair"] += bool(message.failing)
            return replace(message, costs=self.world.conditions.costs)
        if isinstance(message, CacheChanges) and self.misreports:
            return replace(message, evicted=[])
        return message

    def _ask(self, source, message):
        """ZeroMQ redials by itself, and reaches whichever worker has the address now."""
        source.sending = True
        if not (source.end and source.end.open):
            listener = self.world[source.address]
            if not listener.alive:
                return
            source.end = self.connect(listener)
        source.end.send(message)

    def _check_reply(self, message):
        if isinstance(message, Closed):
            self.clock.seen["unbroken hold" if message.unbroken else "broken hold"] += 1
        elif message.hold in self.core.loans.lent:
            assert all(self.memory.exposed[page] for page in message.pages), "a lent page is not on offer"
            self.clock.seen["loan" if self.core.loans.lent[message.hold] else "empty loan"] += 1
        elif message.trailer is not None:
            sequence = self.roster.sequences[message.hold]
            slots = self.world.requests[sequence.job.id].truth.slots
            self.memory.check_offer(message.pages, slots[message.first * PAGE : sequence.computed])
