"""A timeline under --log-level debug. The processes of one machine share its clock."""

import logging
from time import monotonic

log = logging.getLogger(__name__)


def trace(event: str, started: float, **details: int) -> None:
    log.debug("%s from %.6f to %.6f %s", event, started, monotonic(), details or "")
