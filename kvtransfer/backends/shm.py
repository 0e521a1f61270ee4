"""For peers on one host: shared memory on a CPU, and CUDA IPC on a GPU.

The reader's own threads copy, so the source need not even be running, and a read's end is never in doubt.
A source is known by a file that it keeps open, which a peer finds under /proc for as long as it lives.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from kvtransfer import cuda, hardware
from kvtransfer.backend import Options, Piece, TransferError, Unavailable
from kvtransfer.backends.polling import subdivide
from kvtransfer.buffers import Buffer, SharedBuffer
from kvtransfer.memory_files import map_file, memory_file

SLICE_BYTES = 2 << 20
WORTH_A_HELPER = 4 << 20  # bytes. One core cannot keep the memory busy, but a second takes time to wake


class Address(msgspec.Struct):
    file: str
    name: str  # unique, so that neither a process id nor a descriptor can be mistaken for an old one
    handle: bytes = b""
    offset: int = 0

    def check(self, file: str | None = None) -> None:
        with contextlib.suppress(OSError):
            if os.readlink(file or self.file) == self.name:
                return
        raise TransferError("the peer has gone, or /proc hides it")


class ShmBackend:
    def __init__(self, buffer: Buffer, options: Options) -> None:
        if not (neighbourhood := hardware.neighbourhood()):
            raise Unavailable("it needs Linux. Use tcp.")
        self._buffer, handle, offset = buffer, b"", 0
        if buffer.gpu is not None:
            self.path, self.network = CudaMapping.path, f"cuda {neighbourhood}"
            try:
                handle, offset = cuda.export(buffer.address)
            except TransferError as error:
                raise Unavailable(
                    f"{error}. CUDA IPC needs memory from cudaMalloc: take expandable_segments and "
                    "backend:cudaMallocAsync out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF."
                ) from None
            self._descriptor = memory_file(f"kvtransfer-{options.instance}")
        elif isinstance(buffer, SharedBuffer):
            self.path, self.network = Mapping.path, f"host {neighbourhood}"
            self._descriptor = os.dup(buffer.descriptor)
        else:
            raise Unavailable("this buffer is private memory. Make it with shared_buffer().")
        file = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.address = msgspec.msgpack.encode(Address(file, os.readlink(file), handle, offset))

    def connect(self, address: bytes) -> "Mapping | CudaMapping":
        peer, buffer = msgspec.msgpack.decode(address, type=Address), self._buffer
        peer.check()
        return Mapping(peer, buffer) if isinstance(buffer, SharedBuffer) else CudaMapping(peer, buffer)

    def close(self) -> None:
        os.close(self._descriptor)


class Mapping:
    path = "shm"

    def __init__(self, peer: Address, buffer: SharedBuffer) -> None:
        self._peer, self._buffer = peer, buffer
        try:
            with open(peer.file, "rb") as file:
                peer.check(f"/proc/self/fd/{file.fileno()}")
                self._theirs = np.frombuffer(map_file(file.fileno(), writable=False), np.uint8)
        except OSError as error:
            raise TransferError(f"cannot map the peer's memory: {error.strerror}") from None
        self._helper = ThreadPoolExecutor(1, "kv-copy")

    def read(self, pieces: list[Piece]) -> None:
        for _, local, size in pieces:
            self._buffer.prepare(local, size)
        # Each thread takes the next slice, so a helper that finds no free core holds nothing up.
        slices = iter(list(subdivide(pieces, SLICE_BYTES)))
        is_large = sum(piece.size for piece in pieces) >= WORTH_A_HELPER
        helping = self._helper.submit(self._copy, slices) if is_large else None
        self._copy(slices)
        if helping and not helping.cancel():
            helping.result()
        self._peer.check()  # the mapping outlives its owner

    def close(self) -> None:
        self._helper.shutdown()
        del self._theirs

    def _copy(self, slices: Iterator[Piece]) -> None:
        ours, theirs = self._buffer.address, self._theirs.ctypes.data
        for remote, local, size in slices:
            ctypes.memmove(ours + local, theirs + remote, size)


class CudaMapping:
    path = "shm/cuda-ipc"

    def __init__(self, peer: Address, buffer: Buffer) -> None:
        self._peer, self._buffer = peer, buffer
        self._base = cuda.attach(peer.handle)

    def read(self, pieces: list[Piece]) -> None:
        self._peer.check()
        cuda.copy(self._buffer.address, self._base + self._peer.offset, pieces)
        self._peer.check()

    def close(self) -> None:
        with contextlib.suppress(TransferError):
            cuda.detach(self._base)
