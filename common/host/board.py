"""A little shared memory, through which the CPU workers of one machine lend each other their cores.

Each worker has a line, and writes only to that. The kernels' threads keep the first word of it, and read
those of the others between any two pieces of work: see engine/kernels/cpu/csrc/team.c.
"""

import ctypes
import mmap
import os
import time
from typing import NamedTuple

LINE_WORDS = 8  # a cache line
BUSY_UNTIL, PREFILLING = 0, 1
CLOSE_ON_EXEC = 1


class Seat(NamedTuple):
    """A worker's place at a board."""

    line: int
    cores: int  # of all the board's workers together
    cpus: list[int]  # on which they run


def make_board(workers: int) -> int:
    """Returns its descriptor."""
    descriptor: int = ctypes.CDLL(None).memfd_create(b"kvbaton-cores", CLOSE_ON_EXEC)  # conda's os has none
    os.ftruncate(descriptor, 8 * LINE_WORDS * workers)
    return descriptor


class Board:
    def __init__(self, descriptor: int, seat: Seat) -> None:
        memory = mmap.mmap(descriptor, 0)
        self.seat, self.address = seat, ctypes.addressof(ctypes.c_char.from_buffer(memory))
        words = memoryview(memory).cast("q")
        self._others = [words[at : at + LINE_WORDS] for at in range(0, len(words), LINE_WORDS)]
        self.lines, self._ours = len(self._others), self._others.pop(seat.line)

    def step(self, *, prefills: bool) -> None:
        self._ours[PREFILLING] = prefills

    def rest(self) -> None:
        """Lends this worker's cores at once. Its next kernel takes them back."""
        self._ours[BUSY_UNTIL] = 0

    def busy_elsewhere(self) -> int:
        now = time.monotonic_ns()
        return sum(line[BUSY_UNTIL] > now for line in self._others)

    def prefilling_elsewhere(self) -> bool:
        now = time.monotonic_ns()
        return any(line[PREFILLING] and line[BUSY_UNTIL] > now for line in self._others)
