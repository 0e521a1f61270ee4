"""Who gives way when requests hold too much."""

from loadbalancer.http.memory import MAX_UNFINISHED, RequestMemory, Stage

MIB = 1 << 20


class Requests:
    def __init__(self):
        self.memory, self.evicted, self.reservations = RequestMemory(100 * MIB), [], {}

    def reserve(self, name, stage, mib):
        if name not in self.reservations:
            self.reservations[name] = self.memory.enter(lambda: self.evicted.append(name))
        if stage is not Stage.ARRIVING:
            self.memory.advance(self.reservations[name], stage)
        self.reservations[name].reserve("all", int(mib * MIB))


def test_the_oldest_unfinished_body_makes_way_for_a_new_one():
    requests = Requests()
    requests.reserve("tiny", Stage.ARRIVING, 0.1)
    for name in "abcdef":
        requests.reserve(name, Stage.ARRIVING, 16)
    assert requests.evicted == ["a", "b"]
    assert requests.memory.reserved < 65 * MIB


def test_unfinished_requests_are_bounded_in_number_too():
    requests = Requests()
    requests.reserve("whole", Stage.WAITING, 0)
    for name in range(MAX_UNFINISHED + 2):
        requests.reserve(name, Stage.ARRIVING, 0)
    assert requests.evicted == [0, 1]


def test_when_it_is_nearly_full_only_large_newcomers_are_refused_and_the_newest_first():
    requests = Requests()
    requests.reserve("running", Stage.RUNNING, 50)
    requests.reserve("first", Stage.WAITING, 10)
    requests.reserve("second", Stage.WAITING, 10)
    requests.reserve("first", Stage.WAITING, 20)
    requests.reserve("running", Stage.RUNNING, 65)
    requests.reserve("small", Stage.WAITING, 0.2)
    assert requests.evicted == ["second"]


def test_small_newcomers_end_no_running_request_but_one_that_holds_far_more_than_its_share():
    requests = Requests()
    for name in range(8):
        requests.reserve(name, Stage.RUNNING, 10)
    for name in range(100, 200):
        requests.reserve(name, Stage.WAITING, 0.2)
    assert 100 < min(requests.evicted) < 150
    requests.reserve(0, Stage.RUNNING, 15)
    requests.reserve("next", Stage.WAITING, 0.2)
    assert requests.evicted[-1] == 0


def test_when_it_is_full_newcomers_go_first_and_then_the_largest():
    requests = Requests()
    requests.reserve("waiting", Stage.WAITING, 5)
    requests.reserve("slow reader", Stage.RUNNING, 60)
    requests.reserve("stream", Stage.RUNNING, 38)
    assert requests.evicted == ["waiting"]
    requests.reserve("stream", Stage.RUNNING, 41)
    assert requests.evicted == ["waiting", "slow reader"]
    requests.reserve("slow reader", Stage.RUNNING, 70)  # it has not noticed yet
    for reservation in requests.reservations.values():
        requests.memory.leave(reservation)
    assert requests.memory.reserved == 0
