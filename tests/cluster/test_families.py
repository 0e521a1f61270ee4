"""Each family through a pair of different sizes, in float32, with chunked prefill and a cache hit."""

import random

import pytest

from engine.kernels.matrix import FP8
from tests.support.compressed import save_compressed, scheme
from tests.support.forked import split_cluster
from tests.support.fp8 import save_fp8, stretch_kv
from tests.support.models import assert_greedy, in_chunks, make_runner, save_model
from tests.support.processes import at_once, eventually

FLAGS = "--dtype", "float32", "--chunked-prefill-size", 32, "--kv-cache-tokens", 512
PROMPTS = [random.Random(length).choices(range(500), k=length) for length in (1, 17, 75)]
LONGER = [*PROMPTS[-1], 7]
CACHED = 64  # the full pages that it shares with the prompt before it
PAGES_PULLED, WINDOW_PAGES_PULLED = 1 + 2 + 5 + 1, 1 + 2 + 2 + 1
WINDOWED = "mistral", "gpt_oss", "gemma2", "gemma3_text", "llama4_text"


def serve(model, sizes, *flags):
    """Each prompt with its answer, and the bytes that decode's ranks received between them."""
    flags = "--model", model, *FLAGS, *flags
    with split_cluster(*flags, prefill=sizes[:1], decode=sizes[1:]) as (balancer, _, decode):
        assert [row["tp"] for row in balancer.workers(2)] == list(sizes)
        answers = [*at_once(lambda prompt: balancer.tokens(prompt, 6), PROMPTS), balancer.tokens(LONGER, 6)]
        eventually(lambda: balancer.cluster()["workers"][0]["prompt_tokens_cached"] == CACHED)
        assert balancer.idle()[1]["prompt_tokens_computed"] == balancer.cluster()["retries"] == 0
        metrics = decode.metrics()
    assert all(len(answer) == 6 for answer in answers)
    received = sum(value for (name, *_), value in metrics.items() if name.endswith("transfer_bytes_total"))
    return list(zip([*PROMPTS, LONGER], answers, strict=True)), received


@pytest.mark.parametrize(
    ("family", "sizes", "numbers_a_token"),
    [
        ("mistral", (2, 1), 2 * 2 * 16),
        ("mixtral", (1, 2), 2 * 2 * 16),
        ("qwen2", (1, 2), 2 * 2 * 16),
        ("qwen3", (2, 1), 2 * 2 * 24),
        ("qwen3_moe", (1, 2), 2 * 2 * 16),
        ("qwen2_moe", (2, 1), 2 * 2 * 16),
        ("glm4_moe", (1, 2), 2 * 2 * 24),
        ("glm4_moe_lite", (2, 1), 40 + 8),
        ("minimax_m2", (2, 1), 2 * 2 * 24),
        ("gpt_oss", (1, 2), 2 * 2 * 24),
        ("gemma2", (1, 2), 2 * 2 * 24),
        ("gemma3_text", (2, 1), 2 * 2 * 24),
        ("llama4_text", (2, 1), 2 * 2 * 24),
        ("ministral3", (1, 2), 2 * 2 * 24),
        ("deepseek_v2", (2, 1), 40 + 8),  # the latent and its rotated part
        ("deepseek_v3", (2, 3), 3 * (40 + 8)),  # and every rank receives them whole
    ],
)
def test_a_pair_gives_transformers_tokens(tmp_path, family, sizes, numbers_a_token):
    model = save_model(tmp_path, family)
    answered, received = serve(model, sizes)
    for prompt, answer in answered:
        assert_greedy(model, prompt, answer)
    pages = PAGES_PULLED + (WINDOW_PAGES_PULLED if family in WINDOWED else PAGES_PULLED)  # in its 2 layers
    assert received == pages * 16 * numbers_a_token * 4


def test_a_norm_over_a_whole_layer_counts_a_shared_kv_head_once(tmp_path):
    model = save_model(tmp_path, "minimax_m2", num_attention_heads=4)
    for prompt, answer in serve(model, (4, 1))[0]:
        assert_greedy(model, prompt, answer)


def test_ranks_may_cut_through_an_fp8_checkpoints_blocks(tmp_path):
    model = save_model(tmp_path / "model", "deepseek_v3", attention_bias=True)
    for prompt, answer in serve(save_fp8(model, "small-block"), (1, 2))[0]:
        assert_greedy(model, prompt, answer)


def test_ranks_may_cut_through_a_4_bit_checkpoints_groups(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe", moe_intermediate_size=96)
    for prompt, answer in serve(save_compressed(model, scheme("W4A16_ASYM", group_size=32)), (2, 1))[0]:
        assert_greedy(model, prompt, answer)


@pytest.mark.parametrize(
    ("family", "sizes", "quantization", "numbers_a_token"),
    [
        ("mixtral", (2, 1), "int8", 2 * 2 * 16),
        ("qwen2", (1, 2), None, 2 * 2 * 16),
        ("deepseek_v3", (2, 1), None, 40 + 8),
    ],
)
def test_an_fp8_cache_agrees_with_one_rank_and_moves_a_byte_a_number(
    tmp_path, family, sizes, quantization, numbers_a_token
):
    model = save_model(tmp_path, family)
    alone = make_runner(model, "auto", quantization=quantization, kv_dtype=FP8)
    if not quantization:  # int8 could not hold the stretched weights
        stretch_kv(model)
    answered, received = serve(
        model, sizes, "--quantization", quantization or "auto", "--kv-cache-dtype", "fp8"
    )
    assert received == PAGES_PULLED * 16 * numbers_a_token * 2
    for prompt, answer in answered:
        logits = in_chunks(alone, prompt + answer, range(len(prompt), len(prompt) + 6))
        # A sum in another order can round a key the other way, so a near tie may differ.
        assert (logits.amax(1) - logits[range(6), answer]).max() < 0.05
