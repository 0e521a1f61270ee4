"""The interface that every backend implements."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

Range = tuple[int, int]  # offset and size, in bytes


class TransferError(Exception):
    """A read or a connection failed. No more of its bytes can land."""


class Unavailable(TransferError):
    """A backend cannot start here, or two peers share none. The message names the cause and the cure."""


class Refused(TransferError):
    """The peer answered, and will not serve those bytes. The path is sound, so the read is not repeated."""


# Never blocks. False while bytes may land, and then True if all have, or it raises TransferError.
Poll = Callable[[], bool]


class ReadInDoubt(Exception):
    """Raised by a backend whose read has failed or stalled, but may still write.

    Its future stays pending until `poll` shows that it has ended, or for good if there is none.
    """

    def __init__(self, *args: object, poll: Poll | None = None) -> None:
        super().__init__(*args)
        self.poll = poll


class Piece(NamedTuple):
    """A run of bytes, by its offsets into the two buffers."""

    remote: int
    local: int
    size: int


def pieces(remote_pages: Iterable[int], local_pages: Iterable[int], page_bytes: int) -> list[Piece]:
    """Pages that are neighbours on both sides become one piece."""
    runs: list[list[int]] = []
    following = None
    for remote, local in zip(remote_pages, local_pages, strict=True):
        if (remote, local) == following:
            runs[-1][2] += page_bytes
        else:
            runs.append([remote * page_bytes, local * page_bytes, page_bytes])
        following = remote + 1, local + 1
    return [Piece(*run) for run in runs]


@dataclass(frozen=True, kw_only=True)
class Options:
    instance: str  # new for each transport, so that a restarted peer is never taken for the old one
    host: str  # to listen on
    advertise_host: str
    port: int
    cards: tuple[str, ...]  # the RDMA ports to use, such as mlx5_0:1. Empty if there are none
    timeout: float  # seconds without progress after which a read should fail, if it safely can
    # A backend that serves reads itself should heed these two.
    secret: bytes = field(default=b"", repr=False)  # both ends prove that they have it
    may_serve: Callable[[list[tuple[int, int]]], bool] | None = None  # given a read's offsets and sizes


class Connection(Protocol):
    path: str  # the backend's name, then the wire that this connection really uses

    def read(self, pieces: list[Piece]) -> None:
        """Returns, or raises TransferError, only once no more bytes can land and the device sees them all.

        Several threads may call it at once. The pieces are within bounds, and none is empty.
        """

    def close(self) -> None:
        """Never called during a read, nor while one is in doubt. Its successor may be open already."""


class Backend(Protocol):
    """Made by calling its class with a buffer and options, which may raise Unavailable."""

    path: str  # what it expects to use. It ends in /rdma if, and only if, all traffic between hosts is RDMA
    network: str  # it can reach only peers that have the same
    address: bytes  # what a peer's `connect` is given

    def connect(self, address: bytes) -> Connection:
        """May block, which delays only this peer's reads. Raises TransferError."""

    def close(self) -> None: ...
