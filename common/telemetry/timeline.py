"""A timeline under --log-level debug. The processes of one machine share its clock.

A log line takes as long as many of the events do, so they are written later, away from what is being timed.
"""

import logging
from collections import deque
from time import monotonic

log = logging.getLogger(__name__)
_unwritten: deque[tuple[str, float, float, object]] = deque(maxlen=10_000)


def trace(event: str, started: float, **details: int) -> None:
    if log.isEnabledFor(logging.DEBUG):
        _unwritten.append((event, started, monotonic(), details or ""))


def write_timeline() -> None:
    while _unwritten:
        log.debug("%s from %.6f to %.6f %s", *_unwritten.popleft())
