"""Mooncake's Transfer Engine, over RDMA or its own TCP.

Its blocking calls spin, and give up while bytes may still land; and a batch counts as failed as soon as one
of its pieces has. So each piece is a batch of its own, polled until it has really ended.
"""

import os
from collections import defaultdict
from functools import partial
from itertools import chain
from typing import Any

import msgspec

from kvtransfer import cuda, hardware
from kvtransfer.backend import Options, Piece, Poll, ReadInDoubt, TransferError, Unavailable
from kvtransfer.backends.polling import Poller, subdivide
from kvtransfer.buffers import Buffer

# Pieces in flight for one read. A restarted peer refuses TCP's at one to four a second, and each must end.
WINDOWS = {"mooncake/rdma": 256, "mooncake/tcp": 16}
# Over RDMA it posts a larger piece in instalments, of 32 MiB by default, and can refuse a later one.
MAX_PIECE_BYTES = 16 << 20
PENDING, DONE, FAILED = 0, 1, -1


class Address(msgspec.Struct):
    host: str
    port: int
    instance: str
    base: int


def load_library() -> Any:
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    if hardware.gpu_direct() == hardware.DMA_BUF:  # it takes that module for granted, and reads this once
        os.environ.setdefault("WITH_NVIDIA_PEERMEM", "0")
    try:
        from mooncake import engine
    except ImportError as error:
        raise Unavailable(
            f"{error}. Install kvbaton's mooncake extra (mooncake-cuda13 for a GPU), "
            "and the system's libibverbs1, libnuma1 and libcurl4."
        ) from None
    return engine


def start_engine(buffer: Buffer, options: Options) -> tuple[Any, str]:
    """An engine with the buffer registered, and its wire."""
    library = load_library()
    if buffer.gpu is not None and not library.SUPPORT_CUDA:
        raise Unavailable("this build cannot reach a GPU. Install kvbaton's mooncake-cuda13 extra instead.")
    os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")  # or ports run out
    os.environ.setdefault("MC_TCP_PROGRESS_TIMEOUT_SEC", str(max(1, round(options.timeout))))
    os.environ.setdefault("MC_TCP_STATUS_TIMEOUT_SEC", str(max(1, round(options.timeout))))
    if ":" in options.advertise_host:
        os.environ.setdefault("MC_USE_IPV6", "1")
    # It ignores the protocol that it is given, and falls back without a word. These two it obeys, or fails.
    wire = "rdma" if options.cards and "MC_FORCE_TCP" not in os.environ else "tcp"
    os.environ["MC_FORCE_HCA" if wire == "rdma" else "MC_FORCE_TCP"] = "1"
    devices = ",".join(dict.fromkeys(card.partition(":")[0] for card in options.cards))
    engine = library.TransferEngine()
    if engine.initialize(_bracketed(options.advertise_host), "P2PHANDSHAKE", wire, devices):
        raise Unavailable(f"it did not start over {wire} {devices}; its own message is above.")
    if engine.register_memory(buffer.address, buffer.size):
        cure = "Raise `ulimit -l`." if buffer.gpu is None else "Check GPUDirect with `kvbaton doctor`."
        raise Unavailable(f"it cannot register {buffer.size >> 20} MiB. {cure}")
    return engine, wire


class MooncakeBackend:
    def __init__(self, buffer: Buffer, options: Options) -> None:
        self._buffer, self._timeout = buffer, options.timeout
        self._engine, self.network = start_engine(buffer, options)
        self._instances: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
        self.path = f"mooncake/{self.network}"
        host, port = options.advertise_host, self._engine.get_rpc_port()
        self.address = msgspec.msgpack.encode(Address(host, port, options.instance, buffer.address))

    def connect(self, address: bytes) -> "MooncakeConnection":
        peer = msgspec.msgpack.decode(address, type=Address)
        # It caches a peer's metadata by name for ever, so each restart on one port gets a new spelling of it.
        seen = self._instances[peer.host, peer.port]
        if peer.instance not in seen:
            seen.append(peer.instance)
        name = f"{_bracketed(peer.host)}:{'0' * seen.index(peer.instance)}{peer.port}"
        # A first read fetches that metadata under a lock that all peers share. A probe waits alone.
        if self._engine.send_probe(name):
            raise TransferError(f"{name} does not answer")
        return MooncakeConnection(self.path, self._engine, name, self._buffer, peer.base, self._timeout)

    def close(self) -> None:
        self._engine.unregister_memory(self._buffer.address)
        del self._engine


class MooncakeConnection:
    def __init__(self, path: str, engine: Any, name: str, buffer: Buffer, base: int, timeout: float) -> None:
        self.path, self._engine, self._name, self._buffer, self._base = path, engine, name, buffer, base
        self._poller = Poller(WINDOWS[path], timeout)

    def read(self, pieces: list[Piece]) -> None:
        # One byte is posted whole or not at all. So a lost peer or card is refused with nothing in doubt.
        scout = pieces[0]._replace(size=1)
        self._poller.run(map(self._post, chain([scout], subdivide(pieces, MAX_PIECE_BYTES))))

    def _post(self, piece: Piece) -> Poll:
        ours, theirs = [self._buffer.address + piece.local], [self._base + piece.remote]
        if batch := self._engine.batch_transfer_async_read(self._name, ours, theirs, [piece.size]):
            return partial(self._has_ended, batch)
        # It does not say how much it had posted, and leaves nothing to poll.
        kind = TransferError if piece.size == 1 else ReadInDoubt
        raise kind(f"Mooncake refused a read from {self._name}")

    def _has_ended(self, batch: int) -> bool:
        status: int = self._engine.transfer_check_status(batch)
        if status != PENDING and self._buffer.gpu is not None and self.path == "mooncake/tcp":
            # It ends with a cudaMemcpy from pageable memory, which may return before the bytes have landed.
            cuda.wait_for_default_stream()
        if status == FAILED:
            raise TransferError(f"Mooncake could not read from {self._name}")
        if status not in (PENDING, DONE):
            raise ReadInDoubt(f"Mooncake gave up on {self._name}")
        return status == DONE

    def close(self) -> None:
        del self._engine  # it has no call that forgets a peer


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
