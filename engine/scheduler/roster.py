"""A worker's sequences and their pages: what a role plans with."""

from collections import OrderedDict
from collections.abc import Container, Iterable
from typing import NamedTuple, Protocol

from common.messages import Counters, Others, Pace, RoleName, Submit
from engine.cache.pool import PagePool
from engine.scheduler.sequence import UNCACHED, Sequence, State

SPARE_ANSWER_SHARE = 0.125


class Capacity(NamedTuple):
    pages: int
    page_size: int
    max_tokens: int  # in one sequence
    chunk_size: int  # prompt tokens in one step
    max_running: int


class Roster:
    def __init__(self, capacity: Capacity, counters: Counters) -> None:
        self.capacity, self.counters = capacity, counters
        self.pool = PagePool(capacity.pages)
        self.pace: Pace | None = None
        self.sequences: dict[str, Sequence] = {}
        # Ordered sets, oldest first. A plain dict is quicker to walk, but slow to take from the front.
        self._queue: OrderedDict[Sequence, None] = OrderedDict()
        self._in: dict[State, dict[Sequence, None]] = {state: {} for state in State}
        self._in[State.WAITING] = self._queue
        self.waiting, self.pulling = self._in[State.WAITING].keys(), self._in[State.PULLING].keys()
        self.preparing, self.running = self._in[State.PREPARING].keys(), self._in[State.RUNNING].keys()
        # The first page of each pull under way. Two pulls that share any page share that one.
        self._expected: dict[bytes, Sequence] = {}
        self._bringing: dict[Sequence, bytes] = {}

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.capacity.page_size)

    def unstarted(self) -> list[Sequence]:
        return [*self.preparing, *self.waiting, *self.pulling]

    def besides(self, client: bytes) -> Others:
        theirs = [each for each in self.sequences.values() if each.client != client]
        waiting = sum(each.client != client for each in self.unstarted())
        tokens, unread = sum(each.length for each in theirs), sum(each.unread for each in theirs)
        return Others(waiting, len(theirs), tokens, unread)

    def add(self, sequence: Sequence, state: State) -> None:
        self.sequences[sequence.key], sequence.state = sequence, state
        self._in[state][sequence] = None

    def move(self, sequence: Sequence, state: State) -> None:
        del self._in[sequence.state][sequence]
        if sequence.state is State.PULLING:
            self.stop_expecting(sequence)
        sequence.state = state
        if state is State.ENDED:
            del self.sequences[sequence.key]
        else:
            self._in[state][sequence] = None

    def hits(self, sequence: Sequence) -> list[int]:
        return self.pool.find(map(sequence.page_name, range(sequence.reusable // self.capacity.page_size)))

    def next_waiting(self) -> Sequence | None:
        """The oldest, but for those whose pages are on their way into the cache."""
        return next((each for each in self.waiting if not (each.awaits_loan or self.is_preceded(each))), None)

    def is_preceded(self, sequence: Sequence) -> bool:
        """Whether it should wait for another's pull, which brings the next page that it lacks."""
        if not self._expected or sequence.patient_until is None:
            return False
        return self._first_lacking(sequence, len(self.hits(sequence))) in self._expected

    def expect(self, sequence: Sequence, name: bytes) -> None:
        if self._expected.setdefault(name, sequence) is sequence:
            self._bringing[sequence] = name

    def stop_expecting(self, sequence: Sequence) -> None:
        if sequence in self._bringing:
            del self._expected[self._bringing.pop(sequence)]

    def admit(self, sequence: Sequence, tokens: int, spare: int = 0) -> bool:
        """Pins its cache hits and reserves room for `tokens` in all, if that leaves `spare` pages.

        It is not admitted to compute a page that another is about to: a step later, that is a hit.
        """
        hits = self.hits(sequence)
        if not sequence.needs_pull and self._is_computing(sequence, len(hits)):
            return False
        pages = self.pool.reserve(hits, self.pages_for(tokens) - len(hits), spare)
        if pages is None:
            return False
        sequence.pages.extend(pages)
        if not sequence.needs_pull:
            sequence.era = self.pool.era
        sequence.named, sequence.computed = len(hits), len(hits) * self.capacity.page_size
        self.counters.prompt_tokens_cached += min(sequence.computed, len(sequence.job.prompt))
        self.move(sequence, State.PULLING if sequence.needs_pull else State.RUNNING)
        if (
            sequence.needs_pull
            and self.caches(sequence)
            and (name := self._first_lacking(sequence, len(hits)))
        ):
            self.expect(sequence, name)
        return True

    def bequeath(self, family: Sequence, heirs: list[Sequence]) -> None:
        """They share the full pages. An heir's first step copies the partial one, so nobody writes to it."""
        pages = family.pages[: self.pages_for(family.computed)]
        self.pool.share(pages.tolist(), len(heirs))
        partial = pages.pop() if len(pages) > family.named else None
        for heir in heirs:
            heir.computed, heir.named, heir.borrowed = family.computed, family.named, partial
            heir.pages.extend(pages)

    def caches(self, sequence: Sequence) -> bool:
        return sequence.era == self.pool.era

    def distrust(self, pages: Iterable[int]) -> None:
        """They leave the cache, and nothing that is being computed from them will join it."""
        doubted = set(pages)
        self.pool.forget(doubted)
        for sequence in self.sequences.values():
            if not doubted.isdisjoint(sequence.pages):
                sequence.era = UNCACHED

    def grow(self, sequence: Sequence) -> bool:
        """Makes room for its newest token."""
        if sequence.length <= len(sequence.pages) * self.capacity.page_size:
            return True
        pages = self.pool.reserve([], 1)
        sequence.pages.extend(pages or [])
        return pages is not None

    def grow_ahead(self, stepping: Container[Sequence]) -> bool:
        """Makes room for every newest token, and for those that a step is drawing. All or nothing."""
        page = self.capacity.page_size
        full = [
            each
            for each in self.running
            if each.length + (each in stepping and not each.ends_next) > len(each.pages) * page
        ]
        pages = self.pool.reserve([], len(full))
        for sequence, number in zip(full, pages or [], strict=False):
            sequence.pages.append(number)
        return pages is not None

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Its first `computed` tokens have their KV, so the pages that they fill can be shared."""
        sequence.computed = computed
        if sequence.borrowed is not None:
            self._give_back(sequence)
        while sequence.named < computed // self.capacity.page_size:
            if self.caches(sequence):
                self.pool.name(sequence.pages[sequence.named], sequence.page_name(sequence.named))
            sequence.named += 1

    def preempt(self, sequence: Sequence) -> None:
        """It goes first in the queue, and later resumes from whatever the cache has kept of it."""
        self.free(sequence)
        self.move(sequence, State.WAITING)
        self._queue.move_to_end(sequence, last=False)
        self.counters.preemptions += 1

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        # Nobody else has an answer's pages, and they are of no use without the prompt's.
        short_answer = sequence.generated < SPARE_ANSWER_SHARE * sequence.length
        if sequence.evict_first_from is not None and sequence.state is State.ENDED and short_answer:
            self.pool.demote(sequence.pages[sequence.evict_first_from :])
        self._give_back(sequence)
        del sequence.pages[:]
        sequence.computed = sequence.named = 0

    def _is_computing(self, sequence: Sequence, page: int) -> bool:
        """Whether that page of it is the next that a running sequence fills."""
        name = self._first_lacking(sequence, page)
        return name is not None and any(
            each.named == page and self.caches(each) and self._first_lacking(each, page) == name
            for each in self.running
        )

    def _first_lacking(self, sequence: Sequence, hits: int) -> bytes | None:
        return sequence.page_name(hits) if hits < sequence.reusable // self.capacity.page_size else None

    def _give_back(self, sequence: Sequence) -> None:
        if sequence.borrowed is not None:
            self.pool.release([sequence.borrowed])
            sequence.borrowed = None


class Plan(NamedTuple):
    admitted: list[Sequence]
    work: dict[Sequence, int]  # how many tokens of each the step computes


class Role(Protocol):
    """A policy with no state of its own, so that a worker can swap one for another."""

    name: RoleName

    def refusal(self, submit: Submit, capacity: Capacity) -> str | None:
        """Why this role could never finish the request, if it could not."""

    def plan(self, roster: Roster) -> Plan:
        """Called between steps, or during one of streams alone once all have room to go on."""
