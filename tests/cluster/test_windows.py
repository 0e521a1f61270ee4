"""Real workers whose windows give up their pages, far past those windows."""

import random

import pytest

from tests.support.faults import run_ahead
from tests.support.forked import split_cluster
from tests.support.models import assert_greedy, save_model

# They make six groups of two, so the last has a spare layer.
LAYERS = ["sliding_attention"] * 4 + ["full_attention"] + ["sliding_attention"] * 6
SHAPE = {"use_sliding_window": True, "sliding_window": 24, "num_hidden_layers": 11, "layer_types": LAYERS}
PROMPT = random.Random(0).choices(range(500), k=600)


@pytest.mark.parametrize(("sizes", "patches"), [((1, 2), []), ((2, 1), [run_ahead])])
def test_a_prompt_that_whole_layers_could_not_hold_gives_transformers_tokens(tmp_path, sizes, patches):
    model = save_model(tmp_path, "qwen2", **SHAPE, initializer_range=0.08)
    flags = "--model", model, "--dtype", "float32", "--chunked-prefill-size", 40, "--kv-cache-tokens", 352
    with split_cluster(*flags, prefill=sizes[:1], decode=sizes[1:], prepare=patches) as (balancer, *_):
        balancer.workers(2)
        assert_greedy(model, PROMPT, answer := balancer.tokens(PROMPT, 60))
        _, decode = balancer.idle()
        # Of 2 layers each: all 38 pages of one group, and 2 of each of the five others.
        assert decode["kv_bytes_received"] == (38 + 5 * 2) * 2 * 16 * 2 * 2 * 16 * 4

        second = [*PROMPT, *answer, 7, 8]
        assert_greedy(model, second, balancer.tokens(second, 20))
        prefill, decode = balancer.idle()
        assert prefill["prompt_tokens_cached"] >= 592
        assert decode["prompt_tokens_computed"] == balancer.cluster()["retries"] == 0
