"""Decode workers that schedule a step while the last one runs, against one that does not."""

import signal

import pytest

from tests.support.faults import run_ahead
from tests.support.forked import ForkedServer
from tests.support.processes import at_once, token_of

CASES = [
    {},
    {"temperature": 1, "seed": 1, "top_p": 0.9, "n": 2},
    {"temperature": 1, "seed": 2, "frequency_penalty": 1.5, "logprobs": 2},
    {"temperature": 1, "seed": 3, "regex": "[a-z]{20,40}!"},
    {"logit_bias": {"7": 100}, "stop_token_ids": [7], "min_tokens": 17},
]


def answers(server):
    replies = at_once(lambda at: server.complete([5] * (3 + 7 * at), 40, **CASES[at]), range(len(CASES)))
    return [[(each["token_ids"], each["finish_reason"]) for each in reply["choices"]] for reply in replies]


@pytest.fixture(scope="module")
def plain(talker):
    with ForkedServer("up", "--model", talker, "--prefill", 0) as server:
        yield server.ready()


def test_answers_are_the_same_through_a_pair_on_two_ranks_and_after_failover(talker, plain):
    flags = "--model", talker, "--kv-cache-tokens", 512
    with (
        ForkedServer("prefill", *flags, prepare=[run_ahead]) as prefill,
        ForkedServer("decode", *flags, "--tp", 2, prepare=[run_ahead]) as group,
        ForkedServer("decode", *flags, prepare=[run_ahead]) as single,
    ):
        expected, split = answers(plain), ("--disaggregate", "always")
        assert [choices[0][1] for choices in expected] == ["length"] * 3 + ["stop"] * 2
        for decode in (group, single):
            with ForkedServer("lb", "--prefill", prefill.url, "--decode", decode.url, *split) as balancer:
                balancer.workers(2)
                assert answers(balancer) == expected
                # The next turn fetches pages that were filled while a step ran ahead.
                before, prompt = balancer.idle()[0], [9, int(decode is group)]
                balancer.tokens(prompt + balancer.tokens(prompt, 50), 1)
                after = balancer.idle()[0]
                assert after["prompt_tokens_borrowed"] == before["prompt_tokens_borrowed"] + 48
                assert after["checksum_failures"] == 0
            assert decode.output().count("a step ahead") > 20

        with ForkedServer("lb", "--decode", group.url, single.url) as balancer:
            balancer.workers(2)
            with balancer.stream([1, 2], 400, **CASES[2]) as events:
                tokens = [token_of(next(events)) for _ in range(5)]
                busy = max(balancer.workers(2), key=lambda row: row["load_tokens"])
                (group if busy["tp"] == 2 else single).process.send_signal(signal.SIGKILL)
                tokens += map(token_of, events)
            assert tokens == plain.tokens([1, 2], 400, **CASES[2])
            assert balancer.cluster()["retries"] == 1
