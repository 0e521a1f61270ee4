"""Who gives way, and whose turn it is."""

from common.http.limits import FairQueue, Occupancy


def test_the_oldest_closable_connection_gives_way_and_more_bytes_do_not_make_it_younger():
    occupancy = Occupancy(max_connections=3, max_bytes=100)
    for name in "abc":
        occupancy.update(name, closable=name != "a", held=0)
    occupancy.update("b", closable=True, held=1)
    assert occupancy.excess() is None
    occupancy.update("d", closable=True, held=0)
    assert occupancy.excess() == "b"
    occupancy.remove("b")
    assert occupancy.excess() is None


def test_memory_is_taken_from_the_oldest_that_holds_some_and_one_alone_may_hold_any():
    occupancy = Occupancy(max_connections=9, max_bytes=100)
    occupancy.update("idle", closable=True, held=0)
    occupancy.update("huge", closable=True, held=1000)
    assert occupancy.excess() is None
    occupancy.update("new", closable=True, held=30)
    assert occupancy.excess() == "huge"


def test_a_newcomer_passes_busy_connections_which_share_the_rest_evenly():
    queue, order = FairQueue(), []

    def busy(name, seconds):
        def step(tag):
            order.append(name)
            queue.push(tag + seconds, step)
            return seconds

        return step

    for name in range(100):
        queue.push(0, busy(name, 1 if name else 0.25))
    for _ in range(103):
        queue.run_next()
    queue.push(0, lambda tag: order.append("new"))
    queue.run_next()
    assert order == [*range(100), 0, 0, 0, "new"]
