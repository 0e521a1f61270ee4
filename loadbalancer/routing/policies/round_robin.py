"""The worker that was picked longest ago."""

from loadbalancer.routing.fleet import Worker
from loadbalancer.routing.policies import PickContext


def pick(workers: list[Worker], context: PickContext) -> Worker:
    return min(workers, key=lambda each: each.last_picked)
