"""What a worker's core asks of the shell around it."""

from typing import NamedTuple

from common.messages import Description, FromWorker, Job, Peer
from engine.scheduler.sequence import Sequence, State
from kvtransfer.holds import Expose, Reply
from kvtransfer.pulls import Ask, Corrupted, Read


class Tell(NamedTuple):
    """A message for a load balancer. If its link has closed, call `balancer_lost`."""

    link: bytes
    message: FromWorker | Description


class Connect(NamedTuple):
    """Asks and Reads will name this source, until its Disconnect."""

    peer: Peer


class Disconnect(NamedTuple):
    source: str


class Entered(NamedTuple):
    """For metrics, traces and logs."""

    key: str
    job: Job
    attempt: int
    state: State
    error: str | None = None


class Compile(NamedTuple):
    """Compile its grammar, away from the steps, and then call `compiled`."""

    sequence: Sequence


class Retire(NamedTuple):
    """Drain as on SIGTERM, and then exit with this error."""

    error: str


class Abort(NamedTuple):
    """Exit at once."""

    error: str


Transfer = Connect | Disconnect | Ask | Reply | Read | Expose | Corrupted
Action = Tell | Transfer | Entered | Compile | Retire | Abort
