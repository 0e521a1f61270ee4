"""Checks and times the ways to sum a layer's results across ranks. All ranks take each step together."""

import hashlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from engine.kernels.choices import ROW_BUCKETS
from engine.kernels.tuning import stopwatch
from engine.kernels.tuning.call import TOLERANCE, describe_failure, worst_error
from engine.kernels.tuning.findings import Findings
from engine.parallel.group import Adder, Group

MOST_ROWS = 1024  # beyond this a sum waits only for the links, which NCCL fills


def tune_sums(
    group: Group, make_adders: Callable[[], dict[str, Adder]], width: int, dtype: torch.dtype, found: Findings
) -> Group:
    """Returns the group with the winners. `found` is alike on all ranks, and stays so."""
    subject = f"all-reduce {width} {str(dtype).removeprefix('torch.')} over {group.shard.size} ranks"
    try:
        adders, fault = make_adders(), None
    except RuntimeError as error:
        adders, fault = {}, describe_failure(error)
    if fault := next(filter(None, group.gather_objects(fault)), None):
        found.dropped[subject, "symmetric memory"] = fault
        return group

    adders = {"nccl": group.sum} | adders
    winners: dict[tuple[torch.dtype, tuple[int, ...]], Adder] = {}
    noise = torch.Generator(group.device).manual_seed(group.shard.rank)
    for fewer, rows in zip((0, *ROW_BUCKETS), ROW_BUCKETS[: ROW_BUCKETS.index(MOST_ROWS) + 1], strict=False):
        decision = f"{subject}, {rows} rows"
        for names in group.gather_objects(list(adders)):
            found.offer(decision, names)
        x = torch.randn(rows - 1, width, generator=noise, device=group.device).to(dtype)
        if name := _fastest(group, decision, adders, x, found):
            found.used.add((decision, name))
            if name != "nccl":
                winners |= {(dtype, (count + 1, width)): adders[name] for count in range(fewer, rows)}
    return group._replace(adders=winners)


def _fastest(group: Group, decision: str, adders: dict[str, Adder], x: Tensor, found: Findings) -> str | None:
    times, expected, checked = found.times.setdefault(decision, {}), group.sum(x.float().clone()), False
    for name in found.ranked(decision):
        if checked and name in times:
            continue
        if fault := _fault(group, adders[name], x, expected):
            found.dropped[decision, name] = fault
            continue
        checked = True
        if name not in times:
            # The rank that comes last waits for no other.
            ours = stopwatch.seconds(partial(adders[name], x.clone()), group.device)
            times[name], found.timed = min(group.gather_objects(ours)), found.timed + 1
    return next(iter(found.ranked(decision)), None)


def _fault(group: Group, adder: Adder, x: Tensor, expected: Tensor) -> str | None:
    try:
        total = adder(x.clone()).float()
        error = worst_error(total, expected)
        fault = None if error <= TOLERANCE[x.dtype] else f"it differs from a sum in float32 by {error:.1%}"
        bits = hashlib.sha256(total.cpu().numpy().tobytes()).digest()
    except RuntimeError as failure:
        fault, bits = describe_failure(failure), b""
    faults, results = zip(*group.gather_objects((fault, bits)), strict=True)
    # Ranks that differed in the last bit could go on to choose different experts.
    return next(filter(None, faults), "the ranks' results differ" if len(set(results)) > 1 else None)
