"""The memory of the KV cache."""

import torch
from torch import Tensor

from engine.cache.layout import KVLayout, region_offsets
from engine.kernels.memory import host_memory
from kvtransfer import Buffer, shared_buffer, wrap
from kvtransfer.device_buffer import device_memory

Region = tuple[KVLayout, torch.dtype]


def pool_buffer(size: int, device: torch.device, *, shared: bool) -> Buffer:
    if device.type == "cuda":
        return wrap(device_memory(size, device))
    return shared_buffer(size) if shared else wrap(host_memory(size))


def allocate_pools(
    regions: list[Region], pages: int, device: torch.device, *, shared: bool
) -> tuple[Buffer, list[Tensor]]:
    """One buffer, which is all that a transport sees, and each region's pages in it."""
    *starts, size = region_offsets([layout for layout, _ in regions], pages)
    buffer = pool_buffer(size, device, shared=shared)
    memory = torch.as_tensor(buffer.array)
    return buffer, [
        memory[start : start + pages * layout.page_bytes].view(dtype).view(pages, *layout.page_shape)
        for start, (layout, dtype) in zip(starts, regions, strict=True)
    ]


def allocate_pool(layout: KVLayout, pages: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return allocate_pools([(layout, dtype)], pages, device, shared=False)[1][0]
