"""Divides one machine's cores and GPUs among the workers of `kvbaton up`."""

import math
import os
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from common.host.board import Seat


class Share(NamedTuple):
    threads: int  # for each rank
    gpus: list[str]  # for CUDA_VISIBLE_DEVICES
    workers_per_device: int


def divide(sizes: list[int], cores: int, gpus: list[str]) -> list[Share]:
    """`sizes` has each worker's ranks. Processes that each spin threads on every core ruin each other."""
    ranks, shares = sum(sizes), []
    placed = [gpus[rank % len(gpus)] for rank in range(ranks)] if gpus else []
    for end, size in zip(accumulate(sizes), sizes, strict=True):
        ours = list(dict.fromkeys(placed[end - size : end]))
        sharers = max(map(placed.count, ours)) if gpus else math.ceil(ranks / size)
        shares.append(Share(max(1, cores // ranks + (end <= cores % ranks)), ours, sharers))
    return shares


def seat(workers: int, cores: int, nodes: list[list[int]]) -> list[tuple[int, Seat]]:
    """For each worker, the number of its board and its seat there. A board's workers lend each other cores.

    Weights are slow to read from afar. So each NUMA node gets a board, if the workers have whole nodes to
    themselves and can be spread evenly.
    """
    cpus = sorted(cpu for node in nodes for cpu in node)
    under_a_quota = 2 * cores < len(cpus)  # a core may count as two CPUs
    if under_a_quota or workers % len(nodes) or cores % len(nodes) or len(set(map(len, nodes))) > 1:
        nodes = [cpus]
    places = (divmod(worker, len(nodes)) for worker in range(workers))
    return [(at, Seat(line, cores // len(nodes), nodes[at])) for line, at in places]


def visible_gpus() -> list[str]:
    # Importing torch takes seconds and memory, which a machine with no NVIDIA driver can be spared.
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
        return []
    import torch

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]
