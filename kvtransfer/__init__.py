"""Reads pages of another process's memory, over shared memory, RDMA or TCP.

The names here are public, and docs/reference/kvtransfer.md describes them. All other names are internal.
"""

from kvtransfer.backend import (
    Backend,
    Connection,
    Options,
    Piece,
    ReadInDoubt,
    TransferError,
    Unavailable,
    pieces,
)
from kvtransfer.buffers import Buffer, shared_buffer, wrap
from kvtransfer.transport import Transport

__all__ = [
    "Backend",
    "Buffer",
    "Connection",
    "Options",
    "Piece",
    "ReadInDoubt",
    "TransferError",
    "Transport",
    "Unavailable",
    "pieces",
    "shared_buffer",
    "wrap",
]
