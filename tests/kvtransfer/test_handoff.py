"""The two state machines, message by message."""

import pytest

from kvtransfer.holds import Expose, HoldEnded, Holds, Reply
from kvtransfer.protocol import Claim, Closed, Limits, Offer, Release
from kvtransfer.pulls import (
    MAX_STUCK_READS,
    Ask,
    Cleared,
    Commit,
    Corrupted,
    PullFailed,
    Pulls,
    Quarantine,
    Read,
)
from kvtransfer.strikes import FIRST_REST_S, Strikes

LIMITS = Limits(lease=10, renew=1, deadline=30, read=5, reads_per_source=2)


def sums(pages):
    return [100 + page for page in pages]


def offer(hold, first, pages, trailer):
    return Offer(hold, first, pages, sums(pages), trailer)


def read(number, source, remote, local):
    return Read(number, source, remote, local, sums(remote))


def pulling(*holds, source="s", pulls=None):
    pulls = pulls or Pulls(LIMITS)
    for hold in holds:
        pulls.claim(hold, source, 3, 0)
        assert pulls.start(hold, [10, 11, 12], 0, 0) == []
    return pulls


def test_a_hold_is_unbroken_only_until_its_lease_ends():
    holds = Holds(LIMITS)
    for key in "ab":
        holds.open(key, 0)
        assert holds.offer(key, [4, 5], sums([4, 5]), [7], 0) == [Expose([4, 5], +1)]
    assert holds.receive(b"r", Claim("a", 1), 9) == [Reply(b"r", offer("a", 1, [5], [7]))]
    assert holds.tick(11) == [Expose([4, 5], -1), HoldEnded("b")]
    assert holds.receive(b"r", Release("b", 2), 12) == [Reply(b"r", Closed("b", unbroken=False))]
    assert holds.receive(b"r", Release("a", 2), 12) == [
        Reply(b"r", Closed("a", True)),
        Expose([4, 5], -1),
        HoldEnded("a"),
    ]


def test_renewing_cannot_pass_the_deadline_which_starts_when_the_hold_is_complete():
    holds = Holds(LIMITS)
    holds.open("a", 0)
    for now in range(131):
        holds.receive(b"r", Claim("a", 0), now)
        if now == 100:
            holds.offer("a", [1], sums([1]), [7], now)
        assert holds.tick(now) == []
    assert holds.tick(131) == [Expose([1], -1), HoldEnded("a")]


@pytest.mark.parametrize("unbroken", [True, False])
def test_commit_waits_for_the_reads_and_then_for_the_source(unbroken):
    pulls = pulling("a")
    assert pulls.receive(offer("a", 0, [1, 2], None), 0) == [read(0, "s", [1, 2], [10, 11])]
    assert pulls.receive(offer("a", 2, [3], [7]), 0) == [read(1, "s", [3], [12])]
    assert pulls.read_ended(1, [sums([3])], 0) == []
    assert pulls.read_ended(0, [sums([1, 2])], 0) == [Ask("s", Release("a", 3))]
    [outcome] = pulls.receive(Closed("a", unbroken), 0)
    assert outcome == Commit("a", [7]) if unbroken else isinstance(outcome, PullFailed)
    assert not pulls.uses("s")


def test_a_confirmation_that_was_not_asked_for_commits_nothing():
    pulls = pulling("a")
    pulls.receive(offer("a", 0, [1, 2, 3], [7]), 0)
    assert [type(action) for action in pulls.receive(Closed("a", True), 0)] == [Quarantine, Ask, PullFailed]


def test_lost_and_repeated_offers_are_mended():
    pulls = pulling("a")
    pulls.receive(offer("a", 0, [1], None), 0)
    assert pulls.receive(offer("a", 2, [3], [7]), 0) == []
    assert pulls.tick(1) == [Ask("s", Claim("a", 1))]
    assert pulls.receive(offer("a", 0, [1, 2, 3], [7]), 1) == [read(1, "s", [2, 3], [11, 12])]


@pytest.mark.parametrize("wrong", [offer("a", 0, [1, 2, 3, 4], None), offer("a", 0, [1], [7])])
def test_an_offer_of_the_wrong_size_fails_the_pull(wrong):
    assert isinstance(pulling("a").receive(wrong, 0)[-1], PullFailed)


def test_a_failed_read_fails_the_pull_and_quarantines_only_the_reads_still_going():
    pulls = pulling("a")
    pulls.receive(offer("a", 0, [1, 2], None), 0)
    pulls.receive(offer("a", 2, [3], [7]), 0)
    quarantine, _, failure = pulls.read_ended(0, "reset", 0)
    assert (quarantine, failure) == (Quarantine([12]), PullFailed("a", "a read failed: reset"))


def test_a_frozen_source_gets_no_more_reads_and_delays_no_other():
    pulls = pulling("other", source="t", pulls=pulling("a", "b", "c"))
    started = [pulls.receive(offer(hold, 0, [1], None), now) for now, hold in enumerate("abc")]
    assert [len(actions) for actions in started] == [1, 1, 0]
    pulls.receive(offer("a", 1, [], None), 5)  # it answers, but its pages do not come
    timed_out = pulls.tick(5.5)
    assert Quarantine([10]) in timed_out
    assert PullFailed("a", "a read timed out") in timed_out
    assert pulls.read_ended(1, [sums([1])], 5.5) == []
    assert pulls.receive(offer("other", 0, [1], None), 5.5) == [read(2, "t", [1], [10])]
    assert pulls.read_ended(0, [sums([1])], 6) == [Cleared([10]), read(3, "s", [1], [10])]


def test_a_source_whose_reads_never_end_is_tried_again_only_so_often():
    pulls, now = Pulls(LIMITS), 0
    for number in range(MAX_STUCK_READS):
        assert pulls.claim("a", "s", 1, now) == [Ask("s", Claim("a", 0))]
        pulls.start("a", [number], 0, now)
        assert pulls.receive(offer("a", 0, [1], None), now) == [read(number, "s", [1], [number])]
        pulls.cancel("a")
        now += LIMITS.read + 1
    assert [type(action) for action in pulls.claim("later", "s", 3, now)] == [PullFailed]
    assert pulls.failing(now) == {"s"}
    pulls.read_ended(0, "reset", now)
    assert pulls.claim("after", "s", 3, now) == [Ask("s", Claim("after", 0))]


@pytest.mark.parametrize("copies", [[[101, 0, 103]], [[101, 102, 103], [101, 0, 103]]])
@pytest.mark.parametrize("unbroken", [True, False])
def test_a_mismatch_in_any_copy_fails_the_pull_and_counts_only_if_the_hold_lasted(copies, unbroken):
    pulls = pulling("a")
    pulls.receive(offer("a", 0, [1, 2, 3], [7]), 0)
    assert pulls.read_ended(0, copies, 0) == [Ask("s", Release("a", 3, spoiled=1))]
    *counted, failure = pulls.receive(Closed("a", unbroken), 0)
    assert (counted, type(failure)) == ([Corrupted("s", 1)] * unbroken, PullFailed)
    assert not pulls.uses("s")


def test_a_mismatch_counts_after_a_cancel_and_does_not_wait_for_a_silent_source():
    pulls = pulling("a", "b")
    for number, hold in enumerate("ab"):
        pulls.receive(offer(hold, 0, [1], None), 0)
        pulls.read_ended(number, [[0]], 0)
    assert pulls.cancel("a") == []
    assert pulls.receive(Closed("a", True), 0) == [Corrupted("s", 1)]
    assert [type(action) for action in pulls.tick(LIMITS.lease + 1)] == [PullFailed]
    assert not pulls.uses("s")


def test_pulls_that_fail_together_count_once_and_a_rest_doubles():
    strikes = Strikes()
    for _ in range(9):
        strikes.failed("s", began=0, now=1)
    strikes.failed("s", began=1, now=2)
    assert not strikes.resting(2)
    strikes.failed("s", began=2, now=3)
    assert (strikes.resting(2.9 + FIRST_REST_S), strikes.resting(3 + FIRST_REST_S)) == ({"s"}, set())
    strikes.failed("s", began=20, now=20)
    assert strikes.resting(19.9 + 2 * FIRST_REST_S) == {"s"}
    strikes.succeeded("s")
    assert not strikes.resting(20)


def test_a_silent_source_is_given_up():
    assert pulling("a").tick(11)[-1] == PullFailed("a", "the source stopped answering")
