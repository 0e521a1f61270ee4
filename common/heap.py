"""The C allocator keeps what is freed, thread by thread, until it is told to give it back."""

import asyncio

import psutil

TRIM_AFTER_S = 0.5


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
