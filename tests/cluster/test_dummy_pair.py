"""A whole pair on one device, on seeded weights, against the torch kernels. Needs no network or model."""

import json
import random

import pytest
import torch

from engine.cache.layout import KVLayout
from engine.kernels.reference import TorchKernels
from engine.models.checkpoint.loader import WeightLoader
from engine.models.checkpoint.weights import SeededWeights
from engine.models.config import read_config
from engine.models.decoder import Decoder
from engine.runner.runner import Runner, allocate_pool
from tests.support.forked import ForkedServer
from tests.support.models import span
from tests.support.processes import Server, at_once

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 2000,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 2048,
}
LENGTHS = [1, 15, 16, 17, 127, 128, 129, 700]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "margin"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_each_token_is_the_oracles_best(tmp_path, device, dtype, margin):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    rng = random.Random(0)
    prompts = [rng.choices(range(2000), k=length) for length in LENGTHS]
    flags = (
        "--disaggregate",
        "always",
        "--dtype",
        dtype,
        "--kv-cache-tokens",
        4096,
        "--chunked-prefill-size",
        128,
        "--max-running-requests",
        16,
    )
    kind = Server if device == "cuda" else ForkedServer
    with kind("up", "--model", tmp_path, "--load-format", "dummy", *flags, device=device) as server:
        server.ready(timeout=200)
        answers = at_once(lambda prompt: server.tokens(prompt, 20), prompts)
        prefill, decode = server.idle()
    assert all(
        row["kernels"].startswith("triton" if device == "cuda" else "cpu-") for row in (prefill, decode)
    )
    assert (prefill["prompt_tokens_computed"], decode["prompt_tokens_computed"]) == (sum(LENGTHS), 0)

    config, where = read_config(tmp_path), torch.device(device)
    model = Decoder(WeightLoader(config, SeededWeights(config, where), TorchKernels(), torch.float32, where))
    oracle = Runner(model, allocate_pool(KVLayout.of(config, 16, 4), 64, torch.float32, where))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer) == 20
        for end, token in enumerate(answer, len(prompt)):
            [logits] = oracle.logits(
                [span(prompt + answer, 0 if end == len(prompt) else end - 1, end, range(64))]
            )
            assert logits.max() - logits[token] <= margin
