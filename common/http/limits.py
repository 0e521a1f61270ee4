"""How an HTTP server's connections share its files, its memory and its event loop."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")


class Occupancy(Generic[Key]):
    """The open connections, and which of them has to give way at a limit."""

    def __init__(self, max_connections: int, max_bytes: int) -> None:
        self.max_connections, self.max_bytes = max_connections, max_bytes
        self._open: set[Key] = set()
        self._closable: OrderedDict[Key, None] = OrderedDict()  # both have the oldest first
        self._holding: OrderedDict[Key, int] = OrderedDict()
        self._bytes = 0

    def update(self, connection: Key, closable: bool, held: int) -> None:
        """`held` is the bytes that it would free by giving way. It keeps its age while it stays closable."""
        self._open.add(connection)
        if closable:
            self._closable[connection] = None
        else:
            self._closable.pop(connection, None)
        held = min(held, self.max_bytes * 3 // 4)  # so that one huge reply is not over the limit alone
        self._bytes += held - self._holding.get(connection, 0)
        if held:
            self._holding[connection] = held
        else:
            self._holding.pop(connection, None)

    def remove(self, connection: Key) -> None:
        self.update(connection, closable=False, held=0)
        self._open.remove(connection)

    def oldest_closable(self) -> Key | None:
        return next(iter(self._closable), None)

    def excess(self) -> Key | None:
        """The next to give way, if a limit is passed. Lack of memory spares those that hold none."""
        if self._bytes > self.max_bytes:
            return next(iter(self._holding))
        return self.oldest_closable() if len(self._open) > self.max_connections else None


class FairQueue:
    """Start-time fair queuing: a connection that asks for little passes those that keep the server busy.

    A connection's tag is the one at which its last step ran, plus the seconds that this step took.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[float, int, Callable[[float], float]]] = []
        self._order = itertools.count()
        self._now = 0.0

    def __len__(self) -> int:
        return len(self._steps)

    def push(self, tag: float, step: Callable[[float], float]) -> None:
        heapq.heappush(self._steps, (max(tag, self._now), next(self._order), step))

    def run_next(self) -> float:
        """A step is given its tag, and returns its seconds."""
        self._now, _, step = heapq.heappop(self._steps)
        return step(self._now)
