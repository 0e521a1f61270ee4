"""How long a device takes over one call."""

import time
from collections.abc import Callable

import torch

REPEATS = 5  # the least time counts, since whatever else uses the device only adds to it
SWEEP_BYTES = 256 << 20  # several times a GPU's cache
SWEEPS = 4


def seconds(call: Callable[[], object], device: torch.device) -> float:
    timer = _on_a_gpu if device.type == "cuda" else _on_the_host
    return min(timer(call) for _ in range(REPEATS))


def _on_the_host(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _on_a_gpu(call: Callable[[], object]) -> float:
    """The sweeps empty the cache, as the other layers will, and last until Python has queued the call."""
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    other_data = torch.empty(SWEEP_BYTES // 4, device="cuda")
    for _ in range(SWEEPS):
        other_data.sum()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
