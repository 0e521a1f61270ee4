"""KV that moves instead of being computed again. The world checks each token and each page."""

import pytest

from common.cache_key import short_name
from engine.scheduler import balancers
from engine.scheduler.core import PATIENCE_S
from kvtransfer.holds import Reply
from kvtransfer.protocol import ClaimPrefix, Closed, Offer
from tests.simulator.model import PAGE
from tests.simulator.world import World

PROMPT = list(range(5 * PAGE + 1))


def total(world, counter):
    return sum(getattr(node.counters, counter) for node in world.incarnations.values())


def after_one_turn(**conditions):
    """Returns the next turn's prompt too, whose answer only d0 has cached."""
    world = World(prefill=[32], decode=[32], policy="cache-aware", **conditions)
    first = world.submit(PROMPT, 4 * PAGE)
    world.run(until=lambda: first.ending)
    return world, [*first.truth.tokens, 1, 2]


def test_the_next_turn_of_a_chat_fetches_the_answer_from_decode():
    world, prompt = after_one_turn()
    second = world.submit(prompt, 3)
    world.settle()
    assert (second.cached, world["p0"].counters.prompt_tokens_borrowed) == (9 * PAGE, 4 * PAGE)
    assert total(world, "prompt_tokens_computed") == len(PROMPT) + 3


def test_a_busy_prefill_worker_serves_its_prefix_to_an_idle_one():
    world = World(prefill=[400, 32], policy="cache-aware")
    world.submit(PROMPT, 1)
    world.settle()
    world["p0"].device.freeze()
    world.submit(PROMPT + [7] * 40, 1)
    second = world.submit([*PROMPT, 9], 1)
    world.run(until=lambda: second.ending)
    assert (second.cached, world["p1"].counters.prompt_tokens_computed) == (5 * PAGE, 2)
    world["p0"].device.thaw()
    world.settle()


def test_no_page_is_pulled_twice_for_requests_that_come_together():
    world = World(prefill=[32], decode=[32], policy="cache-aware")
    for last in range(4):
        world.submit([*PROMPT, last], 4 * PAGE)
    world.settle()
    assert world["d0"].counters.kv_bytes_received == 5 + 4  # and each one's partial page

    world, prompt = after_one_turn()
    for last in range(4):
        world.submit([*prompt[:-1], last], 1)
    world.settle()
    assert world["p0"].counters.kv_bytes_received == 4


def test_a_stale_index_costs_only_time():
    world, prompt = after_one_turn()
    world["d0"].misreports = True
    world.wait(1)
    world["d0"].pool.flush()
    second = world.submit(prompt, 3)
    world.settle()
    assert (second.cached, second.retries, world.clock.seen["empty prefix fetch"]) == (5 * PAGE, [], 1)


def test_a_fetch_that_does_not_come_is_given_up_and_its_pages_quarantined():
    world, prompt = after_one_turn()
    world.wire.freeze()
    second = world.submit(prompt, 1)
    world.wait(PATIENCE_S + 1)
    assert (second.ending, second.retries, world["p0"].pool.counts().quarantined) == ("length", [], 4)
    world.wire.thaw()
    world.settle()


@pytest.mark.parametrize("fault", ["the source dies", "the client leaves"])
def test_a_fetch_may_be_cut_short_at_any_moment(fault):
    for events in range(16):
        world, prompt = after_one_turn(seed=events, restart=0.01, failover_timeout=20)
        second = world.submit(prompt, 3)
        world.move(events)
        world.kill(world["d0"]) if fault == "the source dies" else world.cancel(second)
        world.settle()
        assert second.ending in ("length", "cancelled")


def test_a_worker_serves_nothing_in_the_name_of_one_that_had_its_address():
    world, _ = after_one_turn()
    core = world["d0"].core
    for source, answer in ("d0.earlier", Closed), ("d0", Offer):
        core.receive(b"peer", ClaimPrefix(f"prefix/{source}/r", list(core.roster.pool.names)), 0)
        assert [type(each.message) for each in core.take_actions() if isinstance(each, Reply)] == [answer]


def test_a_new_load_balancer_rebuilds_the_index(monkeypatch):
    monkeypatch.setattr(balancers, "NAMES_AT_ONCE", 2)
    world, prompt = after_one_turn()
    world.add_balancer()
    world.wait(1)
    router = world.balancers[1].router
    assert router.index.pages_of(router.workers["d0"]) == set(map(short_name, world["d0"].pool.names))
    second = world.submit(prompt, 3, via=1)
    world.settle()
    assert second.cached == 9 * PAGE
    world.kill(world["p0"])
    world.kill(world["d0"])
    world.wait(1)
    assert not router.index._cached_on


def test_a_pair_remembers_more_prompts_than_either_pool_holds():
    world = World(prefill=[40], decode=[40], policy="cache-aware")
    prompts = [[start] * len(PROMPT) for start in range(14)]
    for prompt in prompts:
        world.submit(prompt, 2)
        world.settle()
    assert len({*world["p0"].pool.names, *world["d0"].pool.names}) >= 55
