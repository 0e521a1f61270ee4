from itertools import pairwise

from kvtransfer.health import FIRST_REST_S, LONGEST_REST_S, READS_TO_FORGIVE, STRIKES, Health


def demoted(backends=2):
    health = Health(backends)
    health.failed(0, 0, 0, grave=True)
    return health


def test_only_failures_in_a_row_demote():
    health = Health(2)
    for now in range(0, 100, STRIKES):
        for strike in range(STRIKES - 1):
            health.failed(0, now + strike, now + strike)
        assert health.choose(now + STRIKES - 1) == 0
        health.succeeded(0, now + STRIKES - 1)
    for now in range(200, 200 + STRIKES):
        health.failed(0, now, now)
    assert health.choose(210) == 1


def test_one_cut_is_one_failure_however_many_reads_it_ends():
    health = Health(2)
    for _ in range(10):
        health.failed(0, began=1, now=2)
    assert health.choose(3) == 0


def test_a_read_from_before_the_demotion_does_not_undo_it():
    health = demoted()
    health.succeeded(0, began=-1)
    assert health.choose(1) == 1


def test_one_read_tries_it_again_after_a_rest_that_doubles_up_to_a_limit():
    health, trials = demoted(), [0]
    for now in range(1, 4000):
        if health.choose(now) == 0:
            assert health.choose(now) == 1
            health.failed(0, now, now)
            trials.append(now)
    rests = [later - earlier for earlier, later in pairwise(trials)]
    assert rests == [min(FIRST_REST_S * 2**step, LONGEST_REST_S) for step in range(8)]


def test_a_good_trial_restores_it():
    health = demoted()
    assert health.choose(FIRST_REST_S) == 0
    health.succeeded(0, FIRST_REST_S)
    assert health.choose(FIRST_REST_S) == 0


def test_wrong_bytes_demote_though_every_read_succeeds_unless_they_are_rare():
    for reads_between, expected in [(50, 1), (READS_TO_FORGIVE, 0)]:
        health = Health(2)
        for now in range(STRIKES):
            for _ in range(reads_between):
                health.succeeded(0, now)
            health.corrupted(0, now)
        assert health.choose(STRIKES) == expected


def test_with_every_backend_demoted_a_read_still_tries_one_but_no_more():
    assert demoted(1).choose(1) == 0
    health = demoted()
    health.failed(1, 1, 1, grave=True)
    assert health.choose(2) == 0
    assert health.choose(2, spent=[0]) is None
