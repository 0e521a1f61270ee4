"""Waiting on a library that can only be polled, without taking a core from the model."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from kvtransfer.backend import Piece, Poll, ReadInDoubt, TransferError

SHORTEST_S, LONGEST_S = 50e-6, 0.02
OVERSHOOT = 0.02  # a pause is this share of the time that a batch has taken so far


def subdivide(pieces: Iterable[Piece], most: int) -> Iterator[Piece]:
    for remote, local, size in pieces:
        for done in range(0, size, most):
            yield Piece(remote + done, local + done, min(most, size - done))


class Poller:
    """Runs one connection's reads. A read is a series of batches, of which `window` are in flight."""

    def __init__(self, window: int, timeout: float) -> None:
        self.window, self._timeout = window, timeout
        # When a batch last ended. Reads queue behind one another, so any read's counts.
        self.heard = -math.inf

    def run(self, batches: Iterator[Poll]) -> None:
        """Taking a batch from `batches` posts it. That may raise TransferError, if none of it was posted."""
        read = _Read(self, batches)
        while not read.poll():
            now, posted = time.monotonic(), read.flying[0][1]
            if now - max(posted, self.heard) > self._timeout:
                raise ReadInDoubt(f"silent for {self._timeout:g} s", poll=read.poll)
            # By the whole read's age, it would sleep past the window's end.
            time.sleep(min(max((now - posted) * OVERSHOOT, SHORTEST_S), LONGEST_S))


class _Read:
    def __init__(self, poller: Poller, batches: Iterator[Poll]) -> None:
        self._poller, self._batches = poller, batches
        self._failure: TransferError | None = None
        self.flying = deque[tuple[Poll, float]]()  # each batch, and when it was posted

    def poll(self) -> bool:
        """A failure is raised only once every batch that was posted has ended."""
        try:
            if not self._advance():
                return False
        except Exception as error:  # whatever it is, batches may be in flight
            raise ReadInDoubt(str(error)) from None
        if self._failure:
            raise self._failure
        return True

    def _advance(self) -> bool:
        self._post()
        while self.flying:
            try:
                if not self.flying[0][0]():
                    return False
            except TransferError as error:
                self._failure = self._failure or error
            self.flying.popleft()
            self._poller.heard = time.monotonic()
            self._post()
        return True

    def _post(self) -> None:
        room = 0 if self._failure else self._poller.window - len(self.flying)
        try:
            for batch in islice(self._batches, room):
                self.flying.append((batch, time.monotonic()))
        except TransferError as error:
            self._failure = error
