"""The worker with the fewest of this load balancer's tokens outstanding."""

from loadbalancer.routing.fleet import Worker
from loadbalancer.routing.policies import PickContext


def pick(workers: list[Worker], context: PickContext) -> Worker:
    return min(workers, key=lambda each: (each.load, each.last_picked))
