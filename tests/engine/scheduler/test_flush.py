"""Nothing that was computed before a flush is cached after it."""

import pytest

from tests.simulator.world import World

PROMPT = list(range(21))


def flush(world, via=0):
    world.balancers[via].dispatcher.flush_caches()
    world.balancers[via]._act()


def cached(world):
    return [node.name for node in world.nodes.values() if node.pool.names]


@pytest.mark.parametrize("n", [1, 3])
def test_a_flush_at_any_moment_after_the_prompt_began_misses_no_page(n):
    for events in range(70):
        world = World(decode=[32], seed=events, policy="cache-aware")
        request = world.submit(PROMPT, 9, n=n)
        world.run(until=lambda world=world: world["p0"].stepping)
        world.move(events)
        flush(world)
        world.settle()
        assert (request.ending, request.retries, cached(world)) == ("length", [], [])
        again = [world.submit(PROMPT, 2)]
        world.settle()
        again.append(world.submit(PROMPT, 2))
        world.settle()
        assert [each.cached for each in again] == [0, 20]


def test_a_stream_of_another_load_balancer_that_migrates_later_is_not_cached_either():
    world = World(prefill=[], decode=[32, 32], balancers=2, step=0.01)
    request = world.submit(PROMPT, 99)
    world.run(until=lambda: request.output)
    flush(world, via=1)
    world.wait(0.1)
    world["d0"].drain()
    world.settle()
    assert (world.dispatcher.migrations, cached(world)) == (1, [])


def test_a_lender_that_has_not_heard_of_the_flush_lends_nothing():
    world = World(prefill=[32], decode=[32], policy="cache-aware")
    first = world.submit(PROMPT, 16)
    world.settle()
    world.cut(world.balancers[0], world["d0"], 1)
    flush(world)
    second = world.submit(first.truth.tokens, 1)
    world.settle()
    assert second.cached == 0


def test_a_worker_that_was_out_of_reach_is_flushed_when_it_comes_back():
    world = World()
    world.submit(PROMPT, 2)
    world.settle()
    world.reset(world.balancers[0]._links["d0"])
    flush(world)
    world.wait(2)
    assert cached(world) == []
