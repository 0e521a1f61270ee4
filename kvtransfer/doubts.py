"""Follows the reads that may still write, so that none of them keeps a thread."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from kvtransfer.backend import Poll, TransferError
from kvtransfer.threads import start_thread

log = logging.getLogger(__name__)

POLL_S = 0.02


class _Doubt(NamedTuple):
    poll: Poll | None
    end: Callable[[TransferError | None], None]


class Doubts:
    """One thread polls them all, and runs only while there are some."""

    def __init__(self, gpu: int | None) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._watched: list[_Doubt] = []
        self._lost: list[_Doubt] = []  # kept, so that nothing which they use is freed

    def add(self, poll: Poll | None, end: Callable[[TransferError | None], None]) -> None:
        """`end` is called once `poll` shows that no more bytes can land. With no `poll`, that is never."""
        with self._lock:
            if poll and not self._watched:
                start_thread("kv-doubts", self._gpu, self._watch)
            (self._watched if poll else self._lost).append(_Doubt(poll, end))

    def _watch(self) -> None:
        while True:
            time.sleep(POLL_S)
            over = [doubt for doubt in self._watched.copy() if self._is_over(doubt)]
            with self._lock:
                self._watched = [doubt for doubt in self._watched if doubt not in over]
                if not self._watched:
                    return

    def _is_over(self, doubt: _Doubt) -> bool:
        try:
            if not (doubt.poll and doubt.poll()):
                return False
        except TransferError as error:
            doubt.end(error)
        except Exception as error:
            log.warning("a read can be followed no further, and its bytes may still land: %s", error)
            self._lost.append(doubt)
        else:
            doubt.end(None)
        return True
