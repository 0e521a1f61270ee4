"""The memory that all requests hold together, and which must give way when it is full. No I/O."""

from collections.abc import Callable
from enum import Enum
from itertools import chain

UNIT_BYTES = 4096
SMALL_BYTES = 256 << 10
MAX_UNFINISHED = 2048  # each takes some 30 KB even with no byte of its body
# Up to which newcomers are let in. The rest is for answers under way to grow into.
SHARE_FOR_LARGE, SHARE_FOR_SMALL = 3 / 4, 7 / 8


class Stage(Enum):
    ARRIVING = "arriving"
    WAITING = "waiting"
    RUNNING = "running"


class Reservation:
    """One request's part."""

    def __init__(self, memory: "RequestMemory") -> None:
        self.stage, self.bytes = Stage.ARRIVING, 0
        self._memory = memory
        self._units: dict[str, int] = {}

    def reserve(self, purpose: str, size: int) -> None:
        """In place of what it held for that purpose. This may evict any request, itself included."""
        if change := size // UNIT_BYTES - self._units.get(purpose, 0):
            self._units[purpose] = size // UNIT_BYTES
            self._memory.change(self, change * UNIT_BYTES)


class RequestMemory:
    def __init__(self, limit: int) -> None:
        self.limit, self.reserved = limit, 0
        self._reservations: dict[Reservation, Callable[[], None]] = {}  # oldest first, with what evicts each
        self._unfinished: dict[Reservation, None] = {}

    def enter(self, evict: Callable[[], None]) -> Reservation:
        if len(self._unfinished) >= MAX_UNFINISHED:
            self._evict(next(iter(self._unfinished)))
        reservation = Reservation(self)
        self._reservations[reservation], self._unfinished[reservation] = evict, None
        return reservation

    def advance(self, reservation: Reservation, stage: Stage) -> None:
        reservation.stage = stage
        self._unfinished.pop(reservation, None)

    def leave(self, reservation: Reservation) -> None:
        self._unfinished.pop(reservation, None)
        if self._reservations.pop(reservation, None):
            self.reserved -= reservation.bytes

    def change(self, reservation: Reservation, size: int) -> None:
        if reservation not in self._reservations:
            return
        reservation.bytes += size
        self.reserved += size
        while size > 0 and (victim := self._victim(reservation)):
            self._evict(victim)

    def _evict(self, reservation: Reservation) -> None:
        evict = self._reservations[reservation]
        self.leave(reservation)
        evict()

    def _victim(self, grown: Reservation) -> Reservation | None:
        """Unfinished bodies go first, so that holding one open keeps nobody out."""
        running, large = grown.stage is Stage.RUNNING, grown.bytes > SMALL_BYTES
        share = 1 if running else SHARE_FOR_LARGE if large else SHARE_FOR_SMALL
        if self.reserved <= self.limit * share or grown not in self._reservations:
            return None
        least = SMALL_BYTES if large and not running else 0
        unfinished = (each for each in self._unfinished if each.bytes > least)
        newcomers = (each for each in reversed(self._reservations) if each.stage is not Stage.RUNNING)
        large_newcomers = (each for each in newcomers if each.bytes > SMALL_BYTES)
        if victim := next(chain(unfinished, large_newcomers), None):
            return victim
        largest = max(self._reservations, key=lambda each: each.bytes)
        return largest if running or largest.bytes > self.limit * (1 - SHARE_FOR_SMALL) else grown
