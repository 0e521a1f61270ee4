"""How long a device takes, how long it waits, and the most that it can do."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.cases import Figure, Sizes

WARM_UPS = 2
SHORTEST_IDLE_US = 10  # one kernel follows another sooner, even under the profiler


def median_time(call: Callable[[], object], rounds: int = 5) -> float:
    """The call must wait for the device itself."""
    times = []
    for _ in range(WARM_UPS + rounds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UPS:])


def idle_share(busy: list[tuple[float, float]]) -> float:
    """Of the time from the first start to the last end, in microseconds. They may overlap."""
    (first, until), *rest = sorted(busy)
    idle = 0.0
    for start, end in rest:
        idle += start - until if start - until >= SHORTEST_IDLE_US else 0
        until = max(until, end)
    return idle / (until - first)


def busy_times(call: Callable[[], object], device: str) -> list[tuple[float, float]]:
    """When a call's kernels and copies ran, but for the first tenth, which the profiler's start disturbs.

    On a CPU, torch's operations stand in for them.
    """
    kind = device.upper()
    with profile(activities=[getattr(ProfilerActivity, kind)], acc_events=True) as trace:
        call()
    ranges = [each.time_range for each in trace.events() if each.device_type.name == kind]
    if not ranges:
        raise RuntimeError(
            "torch's profiler saw no kernel. Is CUPTI installed, and no other profiler running?"
        )
    return sorted((each.start, each.end) for each in ranges)[len(ranges) // 10 :]


def limits(sizes: Sizes) -> Iterator[Figure]:
    """The memory's bandwidth, and then the rate of a large matrix product."""
    device = torch.get_device_module(sizes.device)

    def each_of_ten(launch: Callable[[], object]) -> float:
        def ten() -> None:
            for _ in range(10):
                launch()
            device.synchronize()

        return median_time(ten) / 10

    large = torch.randn(16 * sizes.side, sizes.side, dtype=getattr(torch, sizes.dtype), device=sizes.device)
    copying = each_of_ten(partial(torch.empty_like(large).copy_, large))
    name = torch.cuda.get_device_name() if large.is_cuda else "CPU"
    yield Figure(name, min(each_of_ten(large.sum), copying / 2), moved=large.nbytes)
    multiplying = each_of_ten(partial(functional.linear, *large.split(sizes.side)[:2]))
    yield Figure(name, multiplying, operations=2 * sizes.side**3)
