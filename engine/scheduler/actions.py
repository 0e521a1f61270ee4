"""What a worker's core asks of the I/O around it."""

from typing import NamedTuple

from common.messages import Job
from engine.scheduler.clients import Tell
from engine.scheduler.sequence import Phase, Sequence
from kvtransfer.holds import Expose, Reply
from kvtransfer.pulls import Ask, Corrupted, Read


class Entered(NamedTuple):
    """For metrics, traces and logs: a sequence's phase has changed. None is its end."""

    key: str
    job: Job
    attempt: int
    phase: Phase | None
    error: str | None = None


class Compile(NamedTuple):
    """Compile its grammar, away from the steps, and then call `compiled`."""

    sequence: Sequence


Action = Tell | Reply | Ask | Read | Expose | Corrupted | Entered | Compile
