"""How many compute threads this process can keep busy."""

import math
import os
from pathlib import Path

import psutil

from common.host import cgroups

NODES = Path("/sys/devices/system/node")


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's CPU quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, *map(math.ceil, cgroups.cpu_quotas())]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return min(limits)


def numa_nodes() -> list[list[int]]:
    """This process's CPUs, grouped by the memory that is near them."""
    ours = os.sched_getaffinity(0)
    nodes = (
        {int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} & ours for node in NODES.glob("node[0-9]*")
    )
    return sorted(sorted(cpus) for cpus in nodes if cpus) or [sorted(ours)]
