"""How much memory a device has, large blocks of it, and copies into it."""

import contextlib
import mmap

import psutil
import torch

from common.host import cgroups

HUGE_PAGE = 2 << 20


def host_memory(size: int) -> torch.Tensor:
    """`size` zero bytes, in huge pages where the system has them. They cost nothing until touched."""
    block = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(block, dtype=torch.uint8)
    return tensor[-tensor.data_ptr() % HUGE_PAGE :][:size]


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return min([psutil.virtual_memory().total, *cgroups.memory_limits()])


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain copy to a GPU would first wait for all the work that is queued there."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
