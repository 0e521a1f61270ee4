"""The worker where the request costs least, given its cache and its queue."""

from loadbalancer.routing.fleet import Worker
from loadbalancer.routing.policies import PickContext, least_load

USES_CACHE = True


def pick(workers: list[Worker], context: PickContext) -> Worker:
    cost, rounds_idle, slack = context.cost, context.rounds_idle, context.slack
    if cost is None:
        return least_load.pick(workers, context)
    # Each round in which a worker is passed over counts for it, so a hot prefix spreads even when there is
    # no queue, and a worker that once measured slow is tried again.
    return min(workers, key=lambda each: (cost(each) - rounds_idle(each) * slack, each.last_picked))
