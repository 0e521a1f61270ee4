"""The memory that all requests hold together, and which must give way when it is full. No I/O."""

from collections.abc import Callable
from enum import Enum

UNIT_BYTES = 4096
SMALL_BYTES = 256 << 10
MAX_UNFINISHED = 2048  # each takes some 30 KB even with no byte of its body
# Up to which newcomers are let in. The rest is for answers under way to grow into.
SHARE_FOR_LARGE, SHARE_FOR_SMALL = 3 / 4, 7 / 8


class Stage(Enum):
    ARRIVING = "arriving"
    WAITING = "waiting"
    RUNNING = "running"


class Holder:
    """One request's part."""

    def __init__(self, memory: "Memory") -> None:
        self.stage, self.bytes = Stage.ARRIVING, 0
        self._memory = memory
        self._units: dict[str, int] = {}

    def hold(self, purpose: str, size: int) -> None:
        """In place of what it held for that purpose. This may evict any request, itself included."""
        if change := size // UNIT_BYTES - self._units.get(purpose, 0):
            self._units[purpose] = size // UNIT_BYTES
            self._memory.change(self, change * UNIT_BYTES)


class Memory:
    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0
        self._holders: dict[Holder, Callable[[], None]] = {}  # oldest first, with what evicts each
        self._unfinished: dict[Holder, None] = {}

    def enter(self, evict: Callable[[], None]) -> Holder:
        if len(self._unfinished) >= MAX_UNFINISHED:
            self._evict(next(iter(self._unfinished)))
        holder = Holder(self)
        self._holders[holder], self._unfinished[holder] = evict, None
        return holder

    def advance(self, holder: Holder, stage: Stage) -> None:
        holder.stage = stage
        self._unfinished.pop(holder, None)

    def leave(self, holder: Holder) -> None:
        self._unfinished.pop(holder, None)
        if self._holders.pop(holder, None):
            self.held -= holder.bytes

    def change(self, holder: Holder, size: int) -> None:
        if holder not in self._holders:
            return
        holder.bytes += size
        self.held += size
        while size > 0 and (victim := self._victim(holder)):
            self._evict(victim)

    def _evict(self, holder: Holder) -> None:
        evict = self._holders[holder]
        self.leave(holder)
        evict()

    def _victim(self, grown: Holder) -> Holder | None:
        """Unfinished bodies go first, so that holding one open keeps nobody out."""
        running, large = grown.stage is Stage.RUNNING, grown.bytes > SMALL_BYTES
        share = 1 if running else SHARE_FOR_LARGE if large else SHARE_FOR_SMALL
        if self.held <= self.limit * share or grown not in self._holders:
            return None
        newcomers = (each for each in reversed(self._holders) if _is_large_newcomer(each))
        if victim := self._oldest_unfinished(SMALL_BYTES if large and not running else 0) or next(
            newcomers, None
        ):
            return victim
        largest = max(self._holders, key=lambda each: each.bytes)
        return largest if running or largest.bytes > self.limit * (1 - SHARE_FOR_SMALL) else grown

    def _oldest_unfinished(self, larger_than: int) -> Holder | None:
        return next((each for each in self._unfinished if each.bytes > larger_than), None)


def _is_large_newcomer(holder: Holder) -> bool:
    return holder.stage is not Stage.RUNNING and holder.bytes > SMALL_BYTES
