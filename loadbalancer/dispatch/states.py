"""Where a flight is: each state names the workers that have a part in it."""

from msgspec import Struct

from loadbalancer.errors import ApiError
from loadbalancer.routing.fleet import Worker


class Unrouted(Struct):
    """Before an attempt, or after the last."""

    decode = None


class Stranded(Unrouted):
    """No worker can take it now, but one may be restarting."""

    error: ApiError
    deadline: float | None = None  # the next tick sets it


class Submitted(Struct):
    """To a prefill worker, which has not admitted it yet."""

    source: Worker
    decode: Worker | None  # it is chosen, but has been sent nothing. None if one token is all that is wanted


class HandingOff(Struct):
    """Until the decode worker's first token shows that it has the KV."""

    source: Worker  # a prefill worker, or the decode worker that the stream migrates from
    decode: Worker


class Decoding(Struct):
    decode: Worker  # after a handoff, or from the start if it prefills the prompt itself


class MigrationAsked(Struct):
    decode: Worker  # it drains, and has been sent a Migrate
    target: Worker


State = Unrouted | Submitted | HandingOff | Decoding | MigrationAsked

TRANSITIONS: dict[type[State], set[type[State]]] = {
    Unrouted: {Submitted, Decoding, Stranded, Unrouted},
    Stranded: {Submitted, Decoding, Unrouted},
    Submitted: {HandingOff, Unrouted},
    HandingOff: {Decoding, Unrouted},
    Decoding: {MigrationAsked, HandingOff, Unrouted},  # a Migrate's answer may come after its target is lost
    MigrationAsked: {HandingOff, Decoding, Unrouted},
}
