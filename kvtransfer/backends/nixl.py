"""NIXL on UCX, over RDMA, TCP or cross-memory attach.

UCX picks a wire by itself, and does not say which. So it is left only one to pick from, between hosts.
NIXL's compiled bindings are used directly: its Python wrapper keeps the progress thread spinning.
"""

import contextlib
import ctypes
import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from kvtransfer import hardware
from kvtransfer.backend import Options, Piece, Poll, ReadInDoubt, TransferError, Unavailable
from kvtransfer.backends.polling import Poller, subdivide
from kvtransfer.buffers import Buffer

log = logging.getLogger(__name__)

PROGRESS_WAIT_US = 100_000  # traffic wakes the progress thread sooner
# A request shows no progress until it ends, so a long read is several.
BATCH_BYTES, WINDOW = 32 << 20, 8
USERS_TRANSPORTS = os.environ.get("UCX_TLS")
TRANSPORTS = {"rdma": "^tcp,sm,cuda_ipc", "tcp": "^ib,cuda_ipc"}


class Address(msgspec.Struct):
    metadata: bytes
    base: int
    gpu: int | None
    neighbourhood: str  # empty unless UCX may take a short cut to a peer on its host
    pid: int


@dataclass(eq=False)
class _Remote:
    """The agent knows a peer once, by name. So connections that overlap share one UCX endpoint."""

    metadata: bytes
    name: str
    users: int = 0


def load_library() -> Any:
    os.environ.setdefault("UCX_LOG_FILE", "stderr")
    torch = sys.modules.get("torch")
    for major in [torch.version.cuda.partition(".")[0]] if torch and torch.version.cuda else ["13", "12"]:
        try:
            _preload(f"nixl_cu{major}")
            return importlib.import_module(f"nixl_cu{major}._bindings")
        except ImportError as error:
            cause = error
    raise Unavailable(f"{cause}. Install kvbaton's nixl extra (nixl-cuda12 beside torch for CUDA 12).")


def _preload(package: str) -> None:
    """The wheel has its own copies of two system libraries, and a process ends up with both of each."""
    if not (found := importlib.util.find_spec(package)) or not found.origin:
        return
    # Loaded apart, each libnl binds to itself. Otherwise one takes the other's calls, and exit crashes.
    for library in [*Path(f"{Path(found.origin).parent}.libs").glob("libnl-route-*"), "libnl-route-3.so.200"]:
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(library), ctypes.RTLD_LOCAL)
    if any(not card.device.startswith("mlx5") for card in hardware.list_cards()):
        # Its libibverbs drives no other card. Loaded first, the system's takes its place.
        with contextlib.suppress(OSError):
            ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_GLOBAL)


def start_agent(buffer: Buffer, options: Options) -> tuple[Any, Any, str]:
    """The library, an agent with the buffer registered, and its wire."""
    nixl, wire = load_library(), "rdma" if options.cards else "tcp"
    os.environ["UCX_TLS"] = USERS_TRANSPORTS or TRANSPORTS[wire]
    if options.cards:
        devices = ",".join(options.cards)
        if os.environ.get("UCX_NET_DEVICES", devices) != devices:
            log.warning("UCX_NET_DEVICES is replaced by %s; choose cards with --ib-device", devices)
        os.environ["UCX_NET_DEVICES"] = devices
    else:
        os.environ.setdefault("UCX_NET_DEVICES", _interface(options))
        # UCX can crash a source whose TCP is cut while it sends, and does so far more often in this protocol.
        os.environ.setdefault("UCX_PROTOS", "^get/rndv")
    config = nixl.nixlAgentConfig()
    config.useProgThread, config.pthrDelay, config.syncMode = True, PROGRESS_WAIT_US, nixl.NIXL_THREAD_SYNC_RW
    try:
        agent = nixl.nixlAgent(options.instance, config)
        agent.createBackend("UCX", {})
        agent.registerMem(_registration(nixl, buffer))
    except Exception as error:  # its exceptions share no base
        raise Unavailable(
            f"it did not start on {os.environ['UCX_NET_DEVICES']} ({error}); its own message is above. "
            "Check `ulimit -l`, and `kvbaton doctor`."
        ) from None
    return nixl, agent, wire


def _interface(options: Options) -> str:
    """Where UCX's TCP listens. It takes an interface, and not an address."""
    if hardware.is_everywhere(options.host):
        return hardware.interface_of(options.advertise_host) or "all"
    if not (interface := hardware.interface_of(options.host)):
        raise Unavailable(f"no network interface has the address {options.host}. Choose another host.")
    return interface


class NixlBackend:
    def __init__(self, buffer: Buffer, options: Options) -> None:
        self.buffer, self.timeout = buffer, options.timeout
        self.nixl, self.agent, self.network = start_agent(buffer, options)
        self.path = f"nixl/{self.network}"
        short_cut = _allows("cma", "sm", "shm") if buffer.gpu is None else _allows("cuda_ipc", "cuda")
        self.neighbourhood = hardware.neighbourhood() if short_cut else ""
        metadata = self.agent.getLocalMD()
        address = Address(metadata, buffer.address, buffer.gpu, self.neighbourhood, os.getpid())
        self.address = msgspec.msgpack.encode(address)
        self._remotes: dict[bytes, _Remote] = {}
        self._changing = threading.RLock()

    def meet(self, metadata: bytes) -> _Remote:
        with self._changing:
            if metadata not in self._remotes:
                self._remotes[metadata] = _Remote(metadata, self.agent.loadRemoteMD(metadata).decode())
            self._remotes[metadata].users += 1
            return self._remotes[metadata]

    def part(self, remote: _Remote) -> None:
        with self._changing:
            remote.users -= 1
            if not remote.users:
                self.drop(remote)

    def drop(self, remote: _Remote) -> None:
        """It has no user left, or its endpoint has failed. The next connection does not share it."""
        with self._changing, contextlib.suppress(self.nixl.nixlNotFoundError):
            if self.knows(remote):
                del self._remotes[remote.metadata]
                self.agent.invalidateRemoteMD(remote.name)

    def knows(self, remote: _Remote) -> bool:
        return self._remotes.get(remote.metadata) is remote

    def connect(self, address: bytes) -> "NixlConnection":
        return NixlConnection(self, msgspec.msgpack.decode(address, type=Address))

    def close(self) -> None:
        self.agent.deregisterMem(_registration(self.nixl, self.buffer))
        del self.agent


class NixlConnection:
    def __init__(self, backend: NixlBackend, peer: Address) -> None:
        self._backend, self._peer, self._poller = backend, peer, Poller(WINDOW, backend.timeout)
        try:
            self._remote = backend.meet(peer.metadata)
        except Exception as error:
            raise TransferError(f"NIXL cannot reach the peer: {error}") from None
        self.path = backend.path
        if peer.neighbourhood and peer.neighbourhood == backend.neighbourhood:
            if backend.network == "rdma" or (peer.gpu, backend.buffer.gpu) != (None, None):
                self.path = "nixl/local"  # the user's UCX_TLS leaves UCX a choice
            elif _may_attach(peer):
                self.path = "nixl/cma"

    def read(self, pieces: list[Piece]) -> None:
        self._poller.run(map(self._post, _batches(pieces)))

    def _post(self, pieces: list[Piece]) -> Poll:
        nixl, agent, buffer, peer = self._backend.nixl, self._backend.agent, self._backend.buffer, self._peer
        ours = [(buffer.address + local, size, buffer.gpu or 0) for _, local, size in pieces]
        theirs = [(peer.base + remote, size, peer.gpu or 0) for remote, _, size in pieces]
        into = nixl.nixlXferDList(_kind(nixl, buffer.gpu), ours)
        out_of = nixl.nixlXferDList(_kind(nixl, peer.gpu), theirs)
        try:
            request = agent.createXferReq(nixl.NIXL_READ, into, out_of, self._remote.name)
        except Exception as error:
            raise TransferError(f"NIXL refused the read: {error}") from None
        if not self._backend.knows(self._remote):  # the name may be a successor's, which could close under it
            agent.releaseXferReq(request)
            raise TransferError("the connection is lost")
        if self._has_ended(agent.postXferReq, request):
            return lambda: True
        return partial(self._has_ended, agent.getXferStatus, request)

    def _has_ended(self, status_of: Callable[[int], Any], request: int) -> bool:
        nixl, agent = self._backend.nixl, self._backend.agent
        try:
            if status_of(request) == nixl.NIXL_IN_PROG:
                return False
        except (nixl.nixlRemoteDisconnectError, nixl.nixlNotFoundError) as error:
            # UCX has closed the endpoint by force, which ends all that was under way on it.
            agent.releaseXferReq(request)
            self._backend.drop(self._remote)
            raise TransferError(f"the connection is lost: {error}") from None
        except Exception as error:
            # Part of it may have been posted, and releasing the request would not cancel that.
            raise ReadInDoubt(f"NIXL: {error}") from None
        agent.releaseXferReq(request)
        return True

    def close(self) -> None:
        self._backend.part(self._remote)


def _batches(pieces: list[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in subdivide(pieces, BATCH_BYTES):
        batch.append(piece)
        if (size := size + piece.size) >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _kind(nixl: Any, gpu: int | None) -> Any:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG


def _registration(nixl: Any, buffer: Buffer) -> Any:
    return nixl.nixlRegDList(_kind(nixl, buffer.gpu), [(buffer.address, buffer.size, buffer.gpu or 0, "")])


def _allows(*transports: str) -> bool:
    setting = os.environ["UCX_TLS"]
    listed = setting.removeprefix("^").split(",")
    return "all" in listed or any(name in listed for name in transports) != setting.startswith("^")


def _may_attach(peer: Address) -> bool:
    """Opening this file needs the same permission as cross-memory attach."""
    with contextlib.suppress(OSError), open(f"/proc/{peer.pid}/mem", "rb"):
        return True
    return False
