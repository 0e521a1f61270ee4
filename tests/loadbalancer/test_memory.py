"""Who gives way when requests hold too much."""

from loadbalancer.http.memory import MAX_UNFINISHED, Memory, Stage

MIB = 1 << 20


class Requests:
    def __init__(self):
        self.memory, self.evicted, self.holders = Memory(100 * MIB), [], {}

    def hold(self, name, stage, mib):
        if name not in self.holders:
            self.holders[name] = self.memory.enter(lambda: self.evicted.append(name))
        if stage is not Stage.ARRIVING:
            self.memory.advance(self.holders[name], stage)
        self.holders[name].hold("all", int(mib * MIB))


def test_the_oldest_unfinished_body_makes_way_for_a_new_one():
    requests = Requests()
    requests.hold("tiny", Stage.ARRIVING, 0.1)
    for name in "abcdef":
        requests.hold(name, Stage.ARRIVING, 16)
    assert requests.evicted == ["a", "b"]
    assert requests.memory.held < 65 * MIB


def test_unfinished_requests_are_bounded_in_number_too():
    requests = Requests()
    requests.hold("whole", Stage.WAITING, 0)
    for name in range(MAX_UNFINISHED + 2):
        requests.hold(name, Stage.ARRIVING, 0)
    assert requests.evicted == [0, 1]


def test_when_it_is_nearly_full_only_large_newcomers_are_refused_and_the_newest_first():
    requests = Requests()
    requests.hold("running", Stage.RUNNING, 50)
    requests.hold("first", Stage.WAITING, 10)
    requests.hold("second", Stage.WAITING, 10)
    requests.hold("first", Stage.WAITING, 20)
    requests.hold("running", Stage.RUNNING, 65)
    requests.hold("small", Stage.WAITING, 0.2)
    assert requests.evicted == ["second"]


def test_small_newcomers_end_no_running_request_but_one_that_holds_far_more_than_its_share():
    requests = Requests()
    for name in range(8):
        requests.hold(name, Stage.RUNNING, 10)
    for name in range(100, 200):
        requests.hold(name, Stage.WAITING, 0.2)
    assert 100 < min(requests.evicted) < 150
    requests.hold(0, Stage.RUNNING, 15)
    requests.hold("next", Stage.WAITING, 0.2)
    assert requests.evicted[-1] == 0


def test_when_it_is_full_newcomers_go_first_and_then_the_largest():
    requests = Requests()
    requests.hold("waiting", Stage.WAITING, 5)
    requests.hold("slow reader", Stage.RUNNING, 60)
    requests.hold("stream", Stage.RUNNING, 38)
    assert requests.evicted == ["waiting"]
    requests.hold("stream", Stage.RUNNING, 41)
    assert requests.evicted == ["waiting", "slow reader"]
    requests.hold("slow reader", Stage.RUNNING, 70)  # it has not noticed yet
    for holder in requests.holders.values():
        requests.memory.leave(holder)
    assert requests.memory.held == 0
