"""Cached pages that one worker pulls from another, so as not to compute them again. No I/O.

A loan fills the borrower's prefix cache, and the sequence then finds its pages there. So a loan that
fails, or brings less than was hoped, costs only time.
"""

from typing import NamedTuple

from engine.scheduler.roster import Roster
from engine.scheduler.sequence import Sequence
from kvtransfer.holds import HoldAction, Holds, Reply
from kvtransfer.protocol import Claim, ClaimPrefix, Closed
from kvtransfer.pulls import PullAction, Pulls


class _Fetch(NamedTuple):
    sequence: Sequence
    pages: list[int]  # the prefix that was here already, pinned, and then those to be filled
    first: int  # of the latter


def _prefix(lender: str) -> str:
    """It names the lender, since one that restarts at its address has the same names in other pages."""
    return f"loan/{lender}/"


class PrefixFetches:
    def __init__(self, worker: str, roster: Roster, holds: Holds, pulls: Pulls) -> None:
        self._worker, self._roster, self._holds, self._pulls = worker, roster, holds, pulls
        self.lent: dict[str, list[int]] = {}  # by hold
        self.borrowed: dict[str, _Fetch] = {}
        self._wishes: dict[Sequence, str] = {}  # loans that have not begun, and their lenders
        self._holds_of: dict[Sequence, str] = {}

    # The lender

    def lend(self, link: bytes, borrow: ClaimPrefix, now: float) -> list[HoldAction]:
        """Offers what is here now, and waits for nothing."""
        key, pool = borrow.hold, self._roster.pool
        if key in self.lent or not key.startswith(_prefix(self._worker)):
            return [Reply(link, Closed(key, unbroken=False))]
        pages = self.lent[key] = pool.find(borrow.names[: pool.total])
        pool.reserve(pages, 0)
        self._holds.open(key, now)
        offered = self._holds.offer(key, pages, pool.checksums_of(pages), [], now)
        return offered + self._holds.receive(link, Claim(key, 0), now)

    def returned(self, hold: str) -> None:
        self._roster.pool.release(self.lent.pop(hold))

    # The borrower

    def wish(self, sequence: Sequence, lender: str) -> None:
        self._wishes[sequence], sequence.awaits_loan = lender, True

    def needs(self, source: str) -> bool:
        """Whether a pull from that worker is under way, or wished for."""
        return self._pulls.uses(source) or source in self._wishes.values()

    def begin(self, now: float) -> list[PullAction]:
        """Each wish, unless another pull is bringing the same pages."""
        actions = []
        for sequence in [each for each in self._wishes if not self._roster.is_preceded(each)]:
            actions += self._begin(sequence, self._wishes.pop(sequence), now)
        return actions

    def settle(self, hold: str, arrived: int) -> None:
        """Its pull is over, and that many pages are known to be right."""
        (sequence, pages, first), pool = self.borrowed.pop(hold), self._roster.pool
        arrived = arrived if self._roster.caches(sequence) else 0
        for index in range(first, first + arrived):
            pool.name(pages[index], sequence.page_name(index))
        pool.release(pages)
        self._roster.counters.prompt_tokens_borrowed += arrived * self._roster.capacity.page_size
        del self._holds_of[sequence]
        self._roster.stop_expecting(sequence)
        sequence.awaits_loan = False

    def cancel(self, sequence: Sequence) -> list[PullAction]:
        sequence.awaits_loan = False
        self._wishes.pop(sequence, None)
        hold = self._holds_of.get(sequence)
        return self._pulls.give_up(hold) if hold else []

    def _begin(self, sequence: Sequence, lender: str, now: float) -> list[PullAction]:
        roster, wanted = self._roster, sequence.reusable // self._roster.capacity.page_size
        hits = roster.hits(sequence)
        pages = (
            roster.pool.reserve(hits, wanted - len(hits), len(roster.running)) if wanted > len(hits) else None
        )
        if pages is None:
            sequence.awaits_loan = False
            return []
        hold = self._holds_of[sequence] = _prefix(lender) + sequence.key
        self.borrowed[hold] = _Fetch(sequence, pages, len(hits))
        names = [sequence.page_name(index) for index in range(len(hits), wanted)]
        roster.expect(sequence, names[0])
        return self._pulls.fetch_prefix(hold, lender, names, pages[len(hits) :], now)
