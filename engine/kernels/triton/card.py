"""What grids and tiles must know of a GPU."""

from typing import NamedTuple, Self

import torch


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that one program may have

    @classmethod
    def of(cls, device: torch.device) -> Self:
        gpu = torch.cuda.get_device_properties(device)
        shared = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]  # only CUDA builds have it
        return cls((gpu.major, gpu.minor), gpu.multi_processor_count, shared)


H100 = Card((9, 0), 132, 227 << 10)
