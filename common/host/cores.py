"""How many compute threads this process can keep busy."""

import math
import os

import psutil

from common.host import cgroups


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's CPU quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, *map(math.ceil, cgroups.cpu_quotas())]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return min(limits)
