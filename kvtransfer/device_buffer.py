"""A buffer in GPU memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kvtransfer.backend import Range

WINDOW_BYTES = 16 << 20


def device_memory(size: int, device: torch.device) -> Tensor:
    """`size` zero bytes that CUDA IPC can export, which it cannot do with torch's expandable segments."""
    # torch obeys the first that is set, and the last mention of an option in it.
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    if "expandable_segments" not in settings:
        return torch.zeros(size, dtype=torch.uint8, device=device)
    torch._C._accelerator_setAllocatorSettings(f"{settings.rstrip(', ')},expandable_segments:False")
    try:
        return torch.zeros(size, dtype=torch.uint8, device=device)
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def bytes_of(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        raise ValueError("a buffer must be contiguous")
    return tensor.detach().view(-1).view(torch.uint8)


class DeviceBuffer:
    """For backends that reach only host memory, it passes through a pinned window, on a stream of its own."""

    def __init__(self, tensor: Tensor, window_bytes: int = WINDOW_BYTES) -> None:
        self.array: Any = bytes_of(tensor)
        self.address, self.size = self.array.data_ptr(), len(self.array)
        self.gpu = tensor.device.index if tensor.is_cuda else None
        self._window_bytes = window_bytes
        self._stream = torch.cuda.Stream(tensor.device) if tensor.is_cuda else None

    def outgoing(self, ranges: list[Range]) -> Iterator[list[memoryview]]:
        for view, pairs in self._windows(ranges):
            with self._copying():
                for device, host in pairs:
                    host.copy_(device, non_blocking=True)
            yield [view]

    def incoming(self, ranges: list[Range]) -> Iterator[list[memoryview]]:
        for view, pairs in self._windows(ranges):
            yield [view]
            with self._copying():
                for device, host in pairs:
                    device.copy_(host, non_blocking=True)

    def _windows(self, ranges: list[Range]) -> Iterator[tuple[memoryview, list[tuple[Tensor, Tensor]]]]:
        """Each filling of the window, with the device and host side of each of its parts."""
        # torch caches pinned memory, so this is cheap after the first time.
        window = torch.empty(self._window_bytes, dtype=torch.uint8, pin_memory=self._stream is not None)
        view, used, pairs = window.numpy().data, 0, []
        for offset, size in ranges:
            while size:
                part = min(size, len(window) - used)
                pairs.append((self.array[offset : offset + part], window[used : used + part]))
                offset, size, used = offset + part, size - part, used + part
                if used == len(window):
                    yield view, pairs
                    used, pairs = 0, []
        if pairs:
            yield view[:used], pairs

    @contextmanager
    def _copying(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()
