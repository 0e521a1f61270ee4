"""Which of a pair goes on caching a prompt. If both did, two fleets would remember no more than one."""

from typing import NamedTuple

from loadbalancer.routing.estimates import Estimates
from loadbalancer.routing.fleet import Worker

LEAD = 0.05  # of a fleet's pools: how far it may run ahead, to keep a prompt where its prefix is


class Duplicate(NamedTuple):
    """The worker whose copy is not needed, from that page on."""

    worker: Worker
    first_page: int


class CachePlacement:
    """It fills the two fleets' caches at one pace, so that both remember equally far back."""

    def __init__(self) -> None:
        self._decode_lead = 0.0

    def duplicate(
        self, prefill: Worker | None, decode: Worker, estimates: Estimates, pools: tuple[int, int]
    ) -> Duplicate | None:
        """`pools` are the tokens that the prefill fleet and the decode fleet hold."""
        tokens, duplicate = estimates.tokens, prefill
        if prefill:
            deeper = estimates.depth(prefill) - estimates.depth(decode)
            if self._decode_lead + LEAD * ((deeper > 0) - (deeper < 0)) > 0:
                duplicate = decode
        self._decode_lead += -tokens / pools[0] if duplicate is decode else tokens / pools[1]
        self._decode_lead = min(max(self._decode_lead, -2 * LEAD), 2 * LEAD)
        if duplicate is None or duplicate.costs.of_pull(tokens) >= duplicate.costs.of_prompt(0, tokens):
            return None  # where a prefix fetch would not pay, each needs its own copy
        return Duplicate(duplicate, estimates.depth(duplicate))
