"""Sums through torch's symmetric memory, where each GPU reads the others' buffers with no help from NCCL."""

import os
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, distributed

from engine.parallel.group import Adder, Group
from kvtransfer import cuda

DTYPES = (torch.bfloat16, torch.float32)  # its kernels have no others
RANKS = (2, 4, 8)


def suits(group: Group, dtype: torch.dtype) -> bool:
    """For the ranks of one node. NCCL's variable is how a host says that its GPUs' links hang."""
    gpus = range(group.shard.size)
    if group.device.type != "cuda" or len(gpus) not in RANKS or dtype not in DTYPES:
        return False
    if os.environ.get("NCCL_P2P_DISABLE", "0") != "0":
        return False
    # Its kernels signal each other with atomic operations, and without those would spin for ever.
    pairs = permutations(gpus, 2)
    return all(torch.cuda.can_device_access_peer(*pair) and cuda.shares_atomics(*pair) for pair in pairs)


def adders(group: Group, dtype: torch.dtype, most_items: int) -> dict[str, Adder]:
    """All ranks call it together."""
    from torch.distributed import _symmetric_memory as symmetric

    assert distributed.group.WORLD
    name, operations = distributed.group.WORLD.group_name, torch.ops.symm_mem
    buffer = symmetric.empty(most_items, dtype=dtype, device=group.device)
    handle = symmetric.rendezvous(buffer, name)

    def room(x: Tensor) -> Tensor:
        return buffer[: x.numel()].view_as(x)

    def one_shot(x: Tensor) -> Any:
        return operations.one_shot_all_reduce_copy(room(x), x, "sum", name)

    def two_shot(x: Tensor) -> Any:
        return operations.two_shot_all_reduce_out(room(x).copy_(x), "sum", name, x)

    def multimem(x: Tensor) -> Tensor:
        return x.copy_(operations.multimem_all_reduce_(room(x).copy_(x), "sum", name))

    return {"one-shot": one_shot, "two-shot": two_shot} | (
        {"multimem": multimem} if handle.multicast_ptr else {}
    )
