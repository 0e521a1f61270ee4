"""Pages that come wrong, and pairs whose reads keep failing. The world checks each token and each page."""

import pytest

from engine.runner.checksums import join
from kvtransfer.strikes import FIRST_REST_S, MAX_STRIKES
from tests.engine.scheduler.test_prefix_fetches import after_one_turn
from tests.simulator.model import PAGE
from tests.simulator.world import World


def rot(world, node, page, reader):
    world.harm("rot")
    world.corrupted.add((world[reader], node))
    world[node].memory.flip(page)


def test_each_copy_of_the_heads_has_a_sum_of_its_own():
    assert join([[1], [2], [10], [2**64 - 1]], kv_heads=2) == [[11], [1]]
    assert join([[1, 2], [10, 20]], kv_heads=4) == [[11, 22]]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_migration_that_comes_wrong_is_recomputed(runs_ahead):
    world = World(prefill=[], decode=[16, 16], runs_ahead=runs_ahead)
    request = world.submit(range(9), 40)
    world.run(until=lambda: len(request.output) > 5)
    world.break_path(world["d1"], world["d0"], "flipped bit", 9)
    world["d0"].drain()
    world.settle()
    assert (request.ending, len(request.retries)) == ("length", 1)
    assert "failed its checksum" in request.retries[0]
    assert world["d1"].counters.checksum_failures > 0


@pytest.mark.parametrize(("page", "origin"), [(6, "computed there"), (0, "pulled from prefill")])
def test_a_page_that_rots_in_a_cache_is_caught_and_leaves_it(page, origin):
    world, prompt = after_one_turn()
    world.settle()
    decode = world["d0"]
    if origin == "pulled from prefill":
        world["p0"].pool.flush()
        world.wait(1)
    name = list(decode.pool.names)[page]
    rot(world, "d0", decode.pool.find([name])[0], reader="p0")
    request = world.submit(prompt, 1)
    world.settle()
    assert (request.retries, world["p0"].counters.checksum_failures) == ([], 1)
    assert len(decode.pool.names) == page
    world.dispatcher.router.disaggregate = "never"
    again = world.submit(prompt, 3)
    world.settle()
    assert again.cached == 9 * PAGE


def one_by_one(world, count):
    requests = []
    for _ in range(count):
        requests.append(world.submit([len(world.requests)] * 9, 3))
        world.run(until=lambda: requests[-1].ending)
    assert {each.ending for each in requests} == {"length"}
    return sum(len(each.retries) for each in requests)


@pytest.mark.parametrize("trouble", ["failed read", "flipped bit"])
@pytest.mark.parametrize("prefill", [[16], [16, 16]])
def test_a_pair_whose_reads_keep_failing_is_avoided_and_tried_again_later(trouble, prefill):
    world = World(prefill=prefill, disaggregate="always")
    world.break_path(world["d0"], world["p0"], trouble, 2 * FIRST_REST_S)
    assert one_by_one(world, 12) == MAX_STRIKES
    assert world.dispatcher.router.workers["d0"].status.failing == {"p0"}
    world.wait(FIRST_REST_S + 1)
    assert one_by_one(world, 6) == 1
    world.wait(2 * FIRST_REST_S + 1)
    sent = world["p0"].counters.kv_bytes_sent
    assert one_by_one(world, 4) == 0
    assert world["p0"].counters.kv_bytes_sent - sent == 4 * 3 // len(prefill)
    world.settle()


def test_one_cut_connection_does_not_part_a_pair():
    world = World(prefill=[32], decode=[32])
    world.wire.freeze()
    requests = [world.submit([start] * 5, 3) for start in range(4)]
    world.wait(1)
    world.cut_reads(world["d0"])
    world.wire.thaw()
    world.settle()
    assert [len(each.retries) for each in requests] == [1] * 4
    assert not world.clock.seen["failing pair"]
