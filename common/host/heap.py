"""The C allocator keeps what is freed, thread by thread, until it is told to give it back."""

import asyncio
import ctypes
import sys

import psutil

TRIM_AFTER_S = 0.5
M_ARENA_MAX = -8  # as glibc's malloc.h has it
ARENAS = 4  # with one, two tokenizers at once run at half speed


def share_among_threads() -> None:
    """So that what one thread has freed, another can use. Call it before they start."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, ARENAS)


class Trimmer:
    def __init__(self) -> None:
        self._due = False

    def trim_soon(self) -> None:
        """For after large work. Many calls share one trim."""
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_later(TRIM_AFTER_S, self._trim)

    def _trim(self) -> None:
        self._due = False
        psutil.heap_trim()
