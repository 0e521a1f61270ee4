"""The memory that a transport reads from and into."""

import mmap
import os
import secrets
import sys
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from kvtransfer.backend import Range
from kvtransfer.memory_files import HUGE_PAGE, make_huge, map_file, memory_file

MAX_VIEWS = 1024  # the most that one scatter or gather system call takes


class Buffer(Protocol):
    address: int
    size: int
    gpu: int | None  # its CUDA device
    array: Any  # its bytes: a numpy array on the host, or a torch tensor on a GPU

    def outgoing(self, ranges: list[Range]) -> Iterator[list[memoryview]]:
        """The ranges as host memory to send, in order. Each list is valid until the next is asked for."""

    def incoming(self, ranges: list[Range]) -> Iterator[list[memoryview]]:
        """Host memory to fill. Its bytes are in the buffer once the next list has been asked for."""


class HostBuffer:
    gpu: int | None = None

    def __init__(self, memory: Any) -> None:
        self._bytes = memoryview(memory).cast("B")
        if self._bytes.readonly:
            raise ValueError("a buffer must be writable")
        self.array: Any = np.frombuffer(self._bytes, np.uint8)
        self.address: int = self.array.ctypes.data
        self.size = len(self._bytes)

    def outgoing(self, ranges: list[Range]) -> Iterator[list[memoryview]]:
        for first in range(0, len(ranges), MAX_VIEWS):
            yield [self._bytes[offset : offset + size] for offset, size in ranges[first : first + MAX_VIEWS]]

    incoming = outgoing


class SharedBuffer(HostBuffer):
    def __init__(self, size: int) -> None:
        self.descriptor = memory_file(f"kvtransfer-{secrets.token_hex(16)}")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)
        super().__init__(map_file(self.descriptor, writable=True))
        self._untouched = set(range(size // HUGE_PAGE))

    def prepare(self, offset: int, size: int) -> None:
        """Before a write. One huge page costs a quarter of the faults that it spares, and copies faster."""
        for number in range(offset // HUGE_PAGE, -(-(offset + size) // HUGE_PAGE)):
            if number in self._untouched:
                self._untouched.discard(number)
                make_huge(self.address + number * HUGE_PAGE)


def wrap(memory: Any) -> Buffer:
    """A buffer over a contiguous torch tensor, numpy array or bytearray. Nothing is copied."""
    if not hasattr(memory, "is_cuda"):
        return HostBuffer(memory)
    from kvtransfer.device_buffer import DeviceBuffer, bytes_of

    return DeviceBuffer(memory) if memory.is_cuda else HostBuffer(bytes_of(memory).numpy())


def shared_buffer(size: int) -> Buffer:
    """`size` zero bytes of host memory that the shm backend can serve. They cost nothing until touched.

    It is a file in memory that has no name anywhere. So it ends with its last user, however that ends, and
    the size of /dev/shm does not limit it.
    """
    return SharedBuffer(size) if sys.platform == "linux" else HostBuffer(mmap.mmap(-1, size))
