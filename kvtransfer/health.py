"""Which backend a peer's next read should take. No I/O: outcomes and the time go in."""

import math
from collections.abc import Collection
from dataclasses import dataclass

STRIKES = 3
FIRST_REST_S, LONGEST_REST_S = 30.0, 960.0
# One check of the bytes can cover many reads, so a few good ones prove nothing against it.
READS_TO_FORGIVE = 1000


@dataclass(slots=True)
class _Record:
    errors: int = 0  # in a row
    corruptions: int = 0
    good_reads: int = 0  # in a row
    failed_at: float = -math.inf
    rest: float = 0.0
    due: float | None = None  # set while it is demoted: when it may be tried again
    on_trial: bool = False


class Health:
    """Backends are known by their rank, and 0 is the best.

    Reads run at once, so one fault ends several. A read that began before the last failure is no news.
    """

    def __init__(self, backends: int) -> None:
        self._records = [_Record() for _ in range(backends)]

    def choose(self, now: float, spent: Collection[int] = ()) -> int | None:
        """`spent` are those that this read has given up. With none spent, there is always an answer."""
        resting = []
        for rank, record in enumerate(self._records):
            if rank in spent:
                continue
            if record.due is None:
                return rank
            if now >= record.due:
                record.due, record.on_trial = now + record.rest, True  # one read takes the risk
                return rank
            resting.append((record.due, rank))
        return None if spent else min(resting)[1]

    def succeeded(self, rank: int, began: float) -> None:
        record = self._records[rank]
        if began >= record.failed_at:
            record.errors, record.due, record.on_trial = 0, None, False
            record.good_reads += 1
            if record.good_reads >= READS_TO_FORGIVE:
                record.corruptions, record.rest = 0, 0.0

    def failed(self, rank: int, began: float, now: float, *, grave: bool = False) -> None:
        """A grave failure is one that is too costly to repeat."""
        record = self._records[rank]
        if grave or began >= record.failed_at:
            record.errors += STRIKES if grave else 1
            self._judge(record, now)

    def corrupted(self, rank: int, now: float) -> None:
        self._records[rank].corruptions += 1
        self._judge(self._records[rank], now)

    def _judge(self, record: _Record, now: float) -> None:
        record.failed_at, record.good_reads = now, 0
        if record.errors + record.corruptions >= STRIKES:
            if record.due is None or record.on_trial:
                record.rest = min(2 * record.rest, LONGEST_REST_S) or FIRST_REST_S
            record.due, record.on_trial = now + record.rest, False
