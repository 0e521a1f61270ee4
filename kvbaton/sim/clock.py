"""Simulated time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self.events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()  # of events that are due at the same time

    def after(self, delay: float, action: Callable[..., None], *arguments: Any) -> None:
        heappush(self.events, (self.now + delay, next(self._order), action, arguments))

    def advance(self) -> None:
        self.now, _, action, arguments = heappop(self.events)
        action(*arguments)
