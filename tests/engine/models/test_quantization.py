"""8-bit weights: FP8 checkpoints against transformers, and rounding at load."""

import random

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from common.errors import UserError
from engine.kernels.matrix import FP8, Matrix
from engine.kernels.reference import TorchKernels
from engine.models.checkpoint.loader import WeightLoader
from engine.models.checkpoint.weights import Checkpoint, SeededWeights
from engine.models.config import parse_config, read_config
from engine.parallel.group import Group
from engine.parallel.shard import Shard
from tests.support.fp8 import save_fp8
from tests.support.models import edit_config, in_chunks, make_runner, oracle_logits, save_model

TOKENS = random.Random(0).choices(range(500), k=40)
DOWN = "model.layers.0.mlp.down_proj.weight"


def reader(folder, shard=None, quantization=None):
    config = replace(read_config(folder), quantization=quantization)
    return WeightLoader(
        config,
        Checkpoint(folder, config),
        TorchKernels(),
        torch.float32,
        "cpu",
        Group(shard or Shard(), "cpu"),
    )


@pytest.mark.parametrize(
    ("family", "layout", "spared"),
    [
        ("mixtral", "tensor", []),
        ("qwen2", "channel", ["k_proj"]),
        ("qwen3_moe", "small-block", []),
        ("deepseek_v3", "block", []),
    ],
)
def test_an_fp8_checkpoint_gives_the_logits_of_its_weights(tmp_path, family, layout, spared):
    source = save_model(tmp_path / "model", family)
    folder = save_fp8(source, layout, spared)
    for kernels in ("torch", "auto"):
        ours = in_chunks(make_runner(folder, kernels), TOKENS, [39, 40])
        torch.testing.assert_close(ours, oracle_logits(source, TOKENS, 2), atol=3e-4, rtol=0)
    assert reader(folder).projection("model.layers.0.self_attn", "o_proj").weight.values.dtype == FP8
    assert reader(folder).weight_bytes() < 0.7 * reader(source).weight_bytes()


@pytest.mark.parametrize(
    ("layout", "quantization"), [("small-block", None), ("block", "int8"), ("tensor", None)]
)
def test_the_ranks_parts_make_up_the_same_weight_at_any_size(tmp_path, layout, quantization):
    folder = save_fp8(save_model(tmp_path / "model", "llama"), layout)
    whole = reader(folder, quantization=quantization).matrix(DOWN).dense(torch.float32)
    for size in (2, 6):
        parts = [reader(folder, Shard(rank, size), quantization).matrix(DOWN) for rank in range(size)]
        assert all(part.values.itemsize == 1 for part in parts)
        assert torch.equal(torch.cat([part.dense(torch.float32) for part in parts], 1), whole)


@pytest.mark.parametrize(("dtype", "most"), [(torch.int8, 0.5 / 127), (FP8, 16 / 448)])
def test_rounding_errs_by_half_a_step_of_each_rows_own_range(dtype, most):
    weight = torch.randn(1100, 64, generator=torch.manual_seed(0)) * torch.logspace(-6, 3, 1100)[:, None]
    weight[7] = 0
    error = (Matrix(weight).quantized(dtype).dense(torch.float32) - weight).abs()
    assert (error <= weight.abs().amax(1, keepdim=True) * most * 1.001).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: tensors.pop(f"{DOWN}_scale_inv"),
            "down_proj.weight .* is FP8, with no float scales",
        ),
        (lambda tensors: tensors.update({f"{DOWN}_scale_inv": torch.ones(3, 3)}), "no float scales"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].float()}), "weight_scale_inv, but config.json"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].to(torch.float8_e5m2)}), "is F8_E5M2"),
        (None, "with a quantization_config"),
    ],
)
def test_an_fp8_checkpoint_that_does_not_add_up(tmp_path, change, message):
    folder = save_fp8(save_model(tmp_path / "model", "llama"), "block")
    if change:
        change(tensors := load_file(folder / "model.safetensors"))
        save_file(tensors, folder / "model.safetensors")
    else:
        edit_config(folder, quantization_config=None)
    with pytest.raises(UserError, match=message):
        reader(folder)


def test_seeded_weights_have_the_blocks_that_their_config_declares():
    sizes = {"vocab_size": 8, "hidden_size": 40, "intermediate_size": 24, "num_attention_heads": 2}
    fp8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    config = parse_config(sizes | {"model_type": "llama", "num_hidden_layers": 1, "quantization_config": fp8})
    weights, name = SeededWeights(config, torch.device("cpu")), "model.layers.0.mlp.up_proj.weight"
    matrix = weights.matrix(name)
    assert (matrix.group, matrix.scales.shape, len(matrix.scales.unique())) == (32, (24, 2), 4)
    torch.testing.assert_close(matrix.dense(torch.float32), weights.vector(name), atol=1e-5, rtol=1 / 16)
