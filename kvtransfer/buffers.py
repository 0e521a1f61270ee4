"""The memory that a transport reads from and into."""

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from kvtransfer.backend import Range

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

    def __init__(self, memory: Any, descriptor: int | None = None) -> None:
        self._bytes = memoryview(memory).cast("B")
        if self._bytes.readonly:
            raise ValueError("a buffer must be writable")
        self.array: Any = np.frombuffer(self._bytes, np.uint8)
        self.address: int = self.array.ctypes.data
        self.size, self.descriptor = len(self._bytes), descriptor

    def outgoing(self, ranges: list[Range]) -> Iterator[list[memoryview]]:
        for first in range(0, len(ranges), MAX_VIEWS):
            yield [self._bytes[offset : offset + size] for offset, size in ranges[first : first + MAX_VIEWS]]

    incoming = outgoing


def wrap(memory: Any) -> Buffer:
    """A buffer over a contiguous torch tensor, numpy array or bytearray. Nothing is copied."""
    if not hasattr(memory, "is_cuda"):
        return HostBuffer(memory)
    from kvtransfer.device_buffer import DeviceBuffer, bytes_of

    return DeviceBuffer(memory) if memory.is_cuda else HostBuffer(bytes_of(memory).numpy())


def memory_file(name: str) -> int:
    """A descriptor. It asks libc, since conda's Python is built without `os.memfd_create`."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def shared_buffer(size: int) -> Buffer:
    """`size` zero bytes of host memory that the shm backend can serve. They cost nothing until touched.

    It is a file in memory that has no name anywhere. So it ends with its last user, however that ends, and
    the size of /dev/shm does not limit it.
    """
    if sys.platform != "linux":
        return HostBuffer(mmap.mmap(-1, size))
    descriptor = memory_file(f"kvtransfer-{secrets.token_hex(16)}")
    os.ftruncate(descriptor, size)
    memory = mmap.mmap(descriptor, size)
    with contextlib.suppress(AttributeError, OSError):  # some of conda's builds lack this name too
        memory.madvise(mmap.MADV_HUGEPAGE)
    buffer = HostBuffer(memory, descriptor)
    weakref.finalize(buffer, os.close, descriptor)
    return buffer
