"""Any worker."""

from loadbalancer.routing.fleet import Worker
from loadbalancer.routing.policies import PickContext


def pick(workers: list[Worker], context: PickContext) -> Worker:
    return context.rng.choice(workers)
