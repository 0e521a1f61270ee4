"""A worker's state machine. No I/O: events and the time go in, and actions come out.

A role decides what each step runs. The core does the rest of a sequence's life, in either role.
"""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy

from common.messages import (
    Admitted,
    Become,
    Cancel,
    Counters,
    Decode,
    DropPrompt,
    Failed,
    Fault,
    Flush,
    Flushed,
    Migrate,
    Migrating,
    Ping,
    PromptsDropped,
    RoleName,
    Status,
    Submit,
    Token,
    Tokens,
    ToWorker,
    Unreadable,
)  # fmt: skip
from engine.scheduler.actions import Action, Compile, Entered
from engine.scheduler.clients import Clients, Tell
from engine.scheduler.intake import Identity, Intake
from engine.scheduler.prefix_fetches import PrefixFetches
from engine.scheduler.roster import Capacity, Role, Roster
from engine.scheduler.sequence import UNCACHED, Phase, Sequence, State, sequence_key
from engine.scheduler.step import Outcome, Sample, Span
from kvtransfer.holds import HoldAction, HoldEnded, Holds
from kvtransfer.protocol import ClaimPrefix, Limits, Release, ToReceiver, ToSource
from kvtransfer.pulls import (
    BAD_CHECKSUM,
    Cleared,
    Commit,
    Corrupted,
    PrefixFetched,
    PullAction,
    PullFailed,
    Pulls,
    Quarantine,
    Read,
)  # fmt: skip

PATIENCE_S = 2.0  # how long a sequence waits for a pull of its pages that is not its own


class Core:
    def __init__(
        self, identity: Identity, capacity: Capacity, roles: Iterable[Role], role: RoleName, limits: Limits
    ) -> None:
        self.identity, self._roles = identity, {each.name: each for each in roles}
        self.role = self._roles[role]
        self.counters = Counters()
        self.roster = Roster(capacity, self.counters)
        self.intake = Intake(identity, capacity)
        self.holds, self.pulls = Holds(limits), Pulls(limits)
        self.loans = PrefixFetches(identity.worker, self.roster, self.holds, self.pulls)
        self.step: dict[Sequence, int] = {}  # what the device is working on
        self.ahead: dict[Sequence, int] = {}  # and what it goes on to, without waiting for `apply`
        self._step_began = 0.0
        self._clients = Clients(self.roster.pool)
        self._actions: list[Action] = []
        self.failing = frozenset[str]()  # sources, as load balancers were last told
        self.draining = False  # to exit
        self.becoming: RoleName | None = None  # it drains to take this role

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def status(self, link: bytes = b"") -> Status:
        roster = self.roster
        return Status(
            len(roster.running), len(roster.unstarted()), roster.pool.counts(), copy(self.counters),
            self.role.name, self.draining or bool(self.becoming), self.becoming, roster.besides(link),
            self._clients.decider, failing=self.failing,
        )  # fmt: skip

    def drained(self) -> bool:
        return self.draining and not (
            self._clients.keeping or self._clients.needing_holds or self.roster.sequences
        )

    # Events

    def drain(self) -> None:
        """Load balancers stop sending work. What is on its way already is still taken."""
        self.draining, self.becoming = True, None
        self._announce()

    def from_balancer(self, link: bytes, message: ToWorker, now: float) -> None:
        self._clients.hear(link, message, self.role.name, now)
        match message:
            case Ping(indexes=indexes):
                self.roster.pace = self._clients.pace
                self._change_role_if_drained()
                self._actions.append(Tell(link, self.status(link)))
                self._actions += self._clients.subscribe(link) if indexes else []
            case Become(role) if role != self.role.name and not self.draining:
                self.becoming = role
                self._announce()
            case Submit():
                self._submit(link, message, now)
            case Unreadable(requests, attempt, reason):
                self._refuse(link, requests, attempt, reason, "invalid_request")
            case DropPrompt(name):
                self.intake.drop(link, name)
            case Flush():
                self.roster.pool.flush()
                self.holds.flush()
                self._actions += [*self._clients.publish(), Tell(link, Flushed())]
            case Cancel(request, attempt, head):
                if sequence := self._find(request, attempt) or self._find(head, attempt):
                    sequence.wanted.pop(request, None)
                    if not sequence.wanted:
                        self._end(sequence)
            case Migrate(request, attempt) if sequence := self._find(request, attempt):
                sequence.asked_to_move = not sequence.is_family

    def compiled(self, sequence: Sequence, grammar: object, error: str | None) -> None:
        if sequence.state is not State.PREPARING:
            return
        sequence.history.grammar = grammar
        if error:
            self._fail(sequence, f"the grammar cannot be used: {error}", "invalid_grammar")
        else:
            self.roster.move(sequence, State.WAITING)

    def refuse(self, link: bytes, submit: Submit, reason: str) -> None:
        self.intake.keep(link, submit)
        self._refuse(link, submit.requests, submit.attempt, reason)

    def balancer_lost(self, link: bytes) -> None:
        self._clients.forget(link)
        if self.intake.kept.pop(link, None):
            self._actions.append(Tell(link, PromptsDropped()))
        for sequence in [each for each in self.roster.sequences.values() if each.client == link]:
            self._fail(sequence, "the load balancer is gone, or fell silent")

    def from_receiver(self, link: bytes, message: ToSource, now: float) -> None:
        if isinstance(message, Release):
            pulled = min(message.pulled, self.roster.pool.total)  # it is a peer's word
            self.counters.kv_bytes_sent += pulled * self.identity.page_bytes
        if isinstance(message, ClaimPrefix):
            self._follow_holds(self.loans.lend(link, message, now))
        else:
            self._follow_holds(self.holds.receive(link, message, now))

    def from_source(self, message: ToReceiver, now: float) -> None:
        self._pulled(self.pulls.receive(message, now), now)

    def read_ended(self, read: Read, result: list[list[int]] | str, now: float) -> None:
        """`result` is an error, or the checksums of what has landed: a list for each copy of the heads."""
        if isinstance(result, str):
            self.counters.reads_failed += 1
        else:
            self.counters.kv_bytes_received += len(read.local) * self.identity.page_bytes
            self.roster.pool.record(zip(read.local, read.checksums, strict=True))
        self._pulled(self.pulls.read_ended(read.id, result, now), now)

    def tick(self, now: float) -> None:
        self._follow_holds(self.holds.tick(now))
        self._pulled(self.pulls.tick(now), now)
        for link in self._clients.silent(now):
            self.balancer_lost(link)
        self._change_role_if_drained()
        self._actions += self._clients.publish()
        for sequence in self.roster.sequences.values():
            if sequence.patient_until is not None and now > sequence.patient_until:
                sequence.patient_until = None
                self._follow_pulls(self.loans.cancel(sequence))
        if stuck := self.pulls.stuck_pages(now):
            # Those pages may never come back, and all the queue would wait behind a sequence that needs them.
            room = (self.roster.capacity.pages - stuck) * self.roster.capacity.page_size
            for sequence in [each for each in self.roster.waiting if each.length >= room]:
                self._fail(sequence, "it does not fit beside the pages that are stuck in quarantine")

    # Steps

    def schedule(self, now: float) -> list[Span]:
        """The next step. Empty if there is nothing to run, or the last has not been applied yet."""
        if self.step:
            return []
        self.step, self._step_began = self._plan(now), now
        return [sequence.span(count) for sequence, count in self.step.items()]

    def schedule_ahead(self, now: float) -> list[Span]:
        """The step after the one under way, if that one only streams and no stream must give way."""
        draws = {each: draw for draw, each in enumerate(self.step)}
        # One with nothing pending is a stream in its step too many.
        if self.ahead or not draws or not all(each.is_streaming or not each.pending for each in draws):
            return []
        if not self.roster.grow_ahead(draws):
            return []
        # A stop token cannot be foreseen. That stream runs once more, and keeps its pages until then.
        work = self._plan(now).items()
        self.ahead = {each: count for each, count in work if not (each.ends_next and each in draws)}
        return [
            each.span_after(draws[each]) if each in draws else each.span(count)
            for each, count in self.ahead.items()
        ]

    def _plan(self, now: float) -> dict[Sequence, int]:
        self._follow_pulls(self.loans.begin(now))
        admitted, work = self.role.plan(self.roster)
        for sequence in admitted:
            self._begin(sequence, now)
        for sequence, count in work.items():
            # Only in the step that ends it here, so that it cannot be preempted under a hold.
            if sequence.asked_to_move and not sequence.hand_off and count == sequence.pending:
                sequence.hand_off = True
                self.holds.open(sequence.key, now, flushed=not self.roster.caches(sequence))
                self._actions.append(Tell(sequence.client, Migrating(sequence.job.id, sequence.attempt)))
        return work

    def apply(self, outcome: Outcome, now: float) -> None:
        """The device has finished the step."""
        step, self.step, self.ahead = self.step, self.ahead, {}
        self.counters.busy_seconds += now - self._step_began
        self._step_began = now
        self.roster.pool.record(outcome.checksums.items())
        drawn, scores = 0, iter(outcome.scores)
        tokens: defaultdict[bytes, list[Token]] = defaultdict(list)
        for sequence, count in step.items():
            pending = sequence.length - sequence.computed  # none, if it ran on past its end
            width = sequence.width if count >= pending else 0
            samples = outcome.samples[drawn : (drawn := drawn + width)]
            if sequence.to_score and (scored := sequence.scored_by(count)):
                self._actions += [
                    Tell(sequence.client, each) for each in sequence.score(scored, next(scores))
                ]
            if (in_prompt := len(sequence.job.prompt) - sequence.computed) > 0:
                self.counters.prompt_tokens_computed += min(count, in_prompt)
            if pending:
                self.roster.advance(sequence, sequence.computed + count)
            if sequence.state is State.ENDED:
                self._free(sequence)
            elif samples and samples[0].error:
                self._fail(sequence, f"the grammar cannot go on: {samples[0].error}", "invalid_grammar")
            elif samples and sequence.phase == "decode" and not sequence.hand_off:
                tokens[sequence.client].append(self._stream(sequence, samples[0]))
            elif samples:
                tokens[sequence.client] += self._emit(sequence, samples, now)
            elif sequence.hand_off:
                self._offer(sequence, None, now)
        self._actions += [Tell(link, Tokens(batch)) for link, batch in tokens.items()]

    # Draining

    def _announce(self) -> None:
        self._actions += [Tell(link, self.status(link)) for link in self._clients.heard]

    def _change_role_if_drained(self) -> None:
        # A hold is the same in either role, and decode may be slow to pull just when it needs help.
        sequences = self.roster.sequences.values()
        if (
            self.becoming
            and not self._clients.keeping
            and all(each.state is State.HELD for each in sequences)
        ):
            self.role, self.becoming = self._roles[self.becoming], None
            self._clients.keeping.update(self._clients.heard)
            self._announce()

    # A sequence's life

    def _find(self, request: str, attempt: int) -> Sequence | None:
        return self.roster.sequences.get(sequence_key(self.identity.fingerprint, request, attempt))

    def _enter(self, sequence: Sequence, phase: Phase | None, error: str | None = None) -> None:
        if phase != sequence.phase:
            sequence.phase = phase
            self._actions.append(Entered(sequence.key, sequence.job, sequence.attempt, phase, error))

    def _submit(self, link: bytes, submit: Submit, now: float) -> None:
        sequence = self.intake.accept(link, submit, self.role)
        if isinstance(sequence, str):
            self._refuse(link, submit.requests, submit.attempt, sequence)
            return
        if sequence.key in self.roster.sequences:
            return
        sequence.era = (
            UNCACHED if isinstance(task := submit.task, Decode) and task.flushed else self.roster.pool.era
        )
        self.roster.add(sequence, State.PREPARING if submit.job.grammar else State.WAITING)
        self._enter(sequence, "queue")
        if submit.job.grammar:
            self._actions.append(Compile(sequence))
        sequence.patient_until = now + PATIENCE_S
        if isinstance(task, Decode):
            size = self.roster.pages_for(sequence.length)
            self._follow_pulls(self.pulls.claim(sequence.key, task.source.id, size, now))
        elif task.fetch:
            sequence.patient_until += task.fetch.patience
            self.loans.wish(sequence, task.fetch.source.id)
            self._follow_pulls(self.loans.begin(now))

    def _refuse(
        self, link: bytes, requests: Iterable[str], attempt: int, reason: str, fault: Fault | None = None
    ) -> None:
        self._actions += [Tell(link, Failed(each, attempt, reason, fault)) for each in requests]

    def _begin(self, sequence: Sequence, now: float) -> None:
        """It has just been given its pages."""
        if sequence.phase == "queue":  # else it was preempted, which its phase includes
            self._enter(sequence, "transfer" if sequence.needs_pull else "prefill")
        if sequence.needs_pull:
            local = sequence.pages[: self.roster.pages_for(sequence.length)].tolist()
            self._follow_pulls(self.pulls.start(sequence.key, local, sequence.named, now))
            return
        if sequence.hand_off:
            self.holds.open(sequence.key, now)
            self._offer(sequence, None, now)
        admitted = [Admitted(request, sequence.attempt, sequence.computed) for request in sequence.wanted]
        self._actions += [Tell(sequence.client, each) for each in admitted]

    def _stream(self, sequence: Sequence, sample: Sample) -> Token:
        """What `_emit` comes to for a stream under way."""
        job, length, finish = sequence.job, sequence.length, sequence.finish(sample.token)
        self.counters.tokens_generated += 1
        self.counters.context_tokens += length
        if finish:
            self._end(sequence)
        else:
            sequence.append(sample.token)
        position = length - len(job.prompt)
        return Token(job.id, sequence.attempt, job.choice, position, sample.token, finish, sample.score)

    def _emit(self, sequence: Sequence, samples: list[Sample], now: float) -> list[Token]:
        tokens = []
        for request, index in sequence.wanted.items():
            (token, score, _), choice = samples[index], sequence.job.choice + index
            finish = sequence.finish(token)
            tokens.append(Token(request, sequence.attempt, choice, sequence.generated, token, finish, score))
        self.counters.tokens_generated += len(tokens)
        self.counters.context_tokens += sequence.length * len(tokens)
        sampled = [sample.token for sample in samples]
        if sequence.hand_off:
            # Even if the answer is over: to find the hold gone would look to decode like a failure.
            self.roster.move(sequence, State.HELD)
            self._enter(sequence, None)
            self._actions += self._clients.publish()
            self._offer(sequence, sampled, now)
        else:
            self._go_on(sequence, sampled)
        return tokens

    def _go_on(self, sequence: Sequence, sampled: list[int]) -> None:
        if sequence.is_family:
            self._split(sequence, sampled)
        elif sequence.finish(sampled[0]):
            self._end(sequence)
        else:
            sequence.append(sampled[0])
            self._enter(sequence, "decode")

    def _split(self, family: Sequence, sampled: list[int]) -> None:
        """Those that the batch has no room for wait, and then find the full pages in the cache."""
        roster, firsts = self.roster, {request: sampled[index] for request, index in family.wanted.items()}
        heirs = [family.heir(request, token) for request, token in firsts.items() if not family.finish(token)]
        heirs = [each for each in heirs if roster.sequences.get(each.key, family) is family]
        room = roster.capacity.max_running - len(roster.running) - len(roster.pulling) + 1
        roster.bequeath(family, heirs[:room])
        self._end(family)
        for place, heir in enumerate(heirs):
            roster.add(heir, State.RUNNING if place < room else State.WAITING)
            self._enter(heir, "decode")

    def _offer(self, sequence: Sequence, sampled: list[int] | None, now: float) -> None:
        ready = sequence.named if sampled is None else self.roster.pages_for(sequence.computed)
        checksums = self.roster.pool.checksums_of(pages := sequence.pages[:ready].tolist())
        self._follow_holds(self.holds.offer(sequence.key, pages, checksums, sampled, now))

    def _commit(self, sequence: Sequence, sampled: list[int], flushed: bool) -> None:
        if len(sampled) < sequence.width or not all(0 <= each < self.identity.vocab_size for each in sampled):
            self._fail(sequence, "the source sent no valid first token")
            return
        sequence.needs_pull, sequence.era = False, UNCACHED if flushed else sequence.era
        self.roster.advance(sequence, sequence.length)
        self.roster.move(sequence, State.RUNNING)
        self._go_on(sequence, sampled)

    def _fail(self, sequence: Sequence, reason: str, fault: Fault | None = None) -> None:
        self._enter(sequence, None, "its grammar failed" if fault else reason)  # the reason may quote it
        self._end(sequence)
        self._refuse(sequence.client, sequence.wanted, sequence.attempt, reason, fault)

    def _end(self, sequence: Sequence) -> None:
        self._enter(sequence, None)
        self._follow_holds(self.holds.cancel(sequence.key))
        self._follow_pulls(self.pulls.cancel(sequence.key) + self.loans.cancel(sequence))
        self._actions += self._clients.publish()  # before its last token, so before the chat's next turn
        self.roster.move(sequence, State.ENDED)
        self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        """Unless the device is writing to its pages: then `apply` frees them."""
        if sequence not in self.step and sequence not in self.ahead:
            self.roster.free(sequence)

    # The handoff's actions

    def _follow_holds(self, actions: list[HoldAction]) -> None:
        for action in actions:
            if not isinstance(action, HoldEnded):
                self._actions.append(action)
                continue
            if action.spoiled:
                self.roster.distrust(action.spoiled)
            if action.hold in self.loans.lent:
                self.loans.returned(action.hold)
            elif (sequence := self.roster.sequences[action.hold]).state is State.HELD:
                self._end(sequence)
            else:
                self._fail(sequence, BAD_CHECKSUM if action.spoiled else "the decode worker is gone")

    def _pulled(self, actions: list[PullAction], now: float) -> None:
        # First, so that a load balancer knows of a failing source before it hears of the failure.
        if (failing := self.pulls.failing(now)) != self.failing:
            self.failing = failing
            self._announce()
        self._follow_pulls(actions)

    def _follow_pulls(self, actions: list[PullAction]) -> None:
        for action in actions:
            match action:
                case Commit(hold, trailer, flushed):
                    self._commit(self.roster.sequences[hold], trailer, flushed)
                case Corrupted(_, pages):
                    self.counters.checksum_failures += pages
                    self._actions.append(action)
                case PrefixFetched(hold, pages):
                    self.loans.settle(hold, pages)
                case PullFailed(hold, reason):
                    self._fail(self.roster.sequences[hold], reason)
                case Quarantine(pages):
                    self.roster.pool.quarantine(pages)
                case Cleared(pages):
                    self.roster.pool.clear(pages)
                case _:
                    self._actions.append(action)
