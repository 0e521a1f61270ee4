"""What the two sides of a benchmark share: their messages, their memory, and the bytes in it."""

import contextlib
import socket
import struct
from typing import Any, NamedTuple

import msgspec
import numpy as np
import psutil

from kvtransfer import Buffer, TransferError, Transport, Unavailable, shared_buffer, wrap
from kvtransfer.backends import tcp

VERSION = 1
SILENCE_S = 120.0
MAX_MESSAGE_BYTES = 1 << 20
LENGTH = struct.Struct("<I")


class Message(msgspec.Struct, tag=True):
    pass


class Open(Message):
    version: int
    backend: str
    size: int
    seed: int


class Opened(Message):
    endpoint: bytes


class Refused(Message):
    reason: str


class Blast(Message):
    """Asks for this many bytes on the control socket itself, which measures a plain socket."""

    size: int


class Cpu(Message):
    """Asks for, and answers with, the processor time used so far."""

    seconds: float = 0.0


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        # The kernel's time-outs: Python's would slow the socket that is the yardstick.
        tcp.configure(connection, SILENCE_S, socket.SO_RCVTIMEO, socket.SO_SNDTIMEO)

    def send(self, message: Message) -> None:
        data = msgspec.msgpack.encode(message)
        self.socket.sendall(LENGTH.pack(len(data)) + data)

    def receive(self, kind: Any) -> Any:
        self.fill(memoryview(header := bytearray(LENGTH.size)))
        if (size := LENGTH.unpack(header)[0]) <= MAX_MESSAGE_BYTES:
            self.fill(memoryview(data := bytearray(size)))
            with contextlib.suppress(msgspec.DecodeError, ValueError):
                return msgspec.msgpack.decode(data, type=kind)
        raise ConnectionError("the other side is not this benchmark")

    def fill(self, view: memoryview) -> None:
        while view:
            if not (count := self.socket.recv_into(view, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the other side closed the connection")
            view = view[count:]


class Side(NamedTuple):
    """How one side is set up. Each host chooses its own."""

    device: str = "cpu"
    ib_device: str | None = None
    require_rdma: bool = False
    advertise_host: str | None = None

    def allocate(self, size: int, backend: str) -> Buffer:
        if self.device == "cuda":
            import torch

            from kvtransfer.device_buffer import device_memory

            if not torch.cuda.is_available():
                raise Unavailable("torch sees no GPU. Check the driver, or use host memory.")
            check_room(size, torch.cuda.mem_get_info()[0])
            return wrap(device_memory(size, torch.device("cuda")))
        check_room(size)
        # As a worker's pool would be.
        return shared_buffer(size) if backend in ("auto", "shm") else wrap(np.zeros(size, np.uint8))

    def transport(self, buffer: Buffer, backend: str, channel: Channel) -> Transport:
        return Transport(
            buffer,
            backend,
            host=channel.socket.getsockname()[0],
            advertise_host=self.advertise_host,
            ib_device=self.ib_device,
            require_rdma=self.require_rdma,
        )


def check_room(size: int, free: int | None = None) -> None:
    free = psutil.virtual_memory().available if free is None else free
    if size > free * 0.9:
        raise TransferError(
            f"it needs {size >> 20} MiB, and {free >> 20} are free. Lower the size or concurrency."
        )


def pattern(size: int, seed: int) -> np.ndarray:
    """Bytes in which no two words are alike, so that one in the wrong place is seen."""
    words = np.arange(1, -(-size // 8) + 1, dtype=np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    words ^= np.uint64(seed)
    return words.view(np.uint8)[:size]


def on_device_of(buffer: Buffer, array: np.ndarray) -> Any:
    if buffer.gpu is None:
        return array
    import torch

    return torch.from_numpy(array).to(buffer.array.device)


def overwrite(buffer: Buffer, size: int, contents: Any) -> None:
    """Its first `size` bytes. It waits for a GPU, since transports ignore stream order."""
    buffer.array[:size] = contents
    if buffer.gpu is not None:
        import torch

        torch.cuda.synchronize(buffer.gpu)
