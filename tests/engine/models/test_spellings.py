"""Checkpoints as the hub has them: nested beside a vision tower, or with all experts in one tensor."""

import copy
import functools
import random
import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from common.errors import UserError
from tests.support import models
from tests.support.models import (
    edit_config,
    edited_tensors,
    in_chunks,
    make_runner,
    oracle_logits,
    save_model,
)
from tests.support.mxfp4 import save_gpt_oss

TOKENS = random.Random(0).choices(range(20, 500), k=40)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# The text model, and some of the names in the hub's index.
NESTED = {
    "gemma3": ("gemma3_text", "layers.0.pre_feedforward_layernorm.weight"),
    "kimi_k25": ("deepseek_v3", "layers.1.mlp.experts.11.up_proj.weight"),
    "llama4": ("llama4_text", "layers.0.feed_forward.experts.gate_up_proj"),
    "mistral3": ("ministral3", "layers.0.self_attn.q_proj.weight"),
}


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    @functools.cache
    def save(wrapper, original=True):
        torch.manual_seed(0)
        family, folder = NESTED[wrapper][0], tmp_path_factory.mktemp(wrapper)
        text = copy.deepcopy(models.TINY | models.FAMILIES[family]) | {"model_type": family}
        tower = TOWER | {"projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16}
        config = AutoConfig.for_model(
            wrapper, text_config=text, vision_config=tower, projection_hidden_size=16
        )
        model = models.unsettle(AutoModelForImageTextToText.from_config(config))
        model.save_pretrained(folder, save_original_format=original)
        return folder

    return save


def assert_same(folder, source):
    ours = in_chunks(make_runner(folder, "auto"), TOKENS, [39, 40])
    torch.testing.assert_close(ours, oracle_logits(source, TOKENS, 2), atol=3e-4, rtol=0)


@pytest.mark.parametrize("wrapper", NESTED)
def test_a_nested_text_model_is_served_under_the_hubs_names(nested, tmp_path, wrapper):
    assert_same(nested(wrapper), nested(wrapper))
    with edited_tensors(folder := shutil.copytree(nested(wrapper), tmp_path / "model")) as tensors:
        for name in list(tensors):  # transformers reads Kimi's layers, and saves them as blocks
            tensors[name.replace("model.blocks.", "model.layers.")] = tensors.pop(name)
        assert f"language_model.model.{NESTED[wrapper][1]}" in tensors
        assert any(name.startswith("vision_") for name in tensors)
    assert_same(folder, nested(wrapper))


@pytest.mark.parametrize("wrapper", ["gemma3", "kimi_k25"])
def test_and_under_the_names_of_transformers_modules(nested, wrapper):
    with edited_tensors(folder := nested(wrapper, original=False)) as tensors:
        assert "model.language_model.norm.weight" in tensors
        assert ("model.language_model.layers.1.mlp.experts.down_proj" in tensors) == (wrapper == "kimi_k25")
    assert_same(folder, folder)


def test_llama_4s_experts_may_come_one_by_one_as_in_its_fp8_files(nested, tmp_path):
    folder = shutil.copytree(nested("llama4"), tmp_path / "model")
    with edited_tensors(folder) as tensors:
        prefix = "language_model.model.layers.0.feed_forward.experts"
        stacks = *tensors.pop(f"{prefix}.gate_up_proj").chunk(2, 2), tensors.pop(f"{prefix}.down_proj")
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {
                f"{prefix}.{at}.{part}_proj.weight": each.T.contiguous() for at, each in enumerate(stack)
            }
    assert_same(folder, nested("llama4"))


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("gpt_oss", "self_attn.sinks mlp.router.bias mlp.experts.gate_up_proj mlp.experts.down_proj_bias"),
        ("minimax_m2", "block_sparse_moe.e_score_correction_bias block_sparse_moe.experts.5.w3.weight"),
        (
            "glm4_moe",
            "mlp.gate.e_score_correction_bias mlp.shared_experts.up_proj.weight self_attn.k_proj.bias",
        ),
        (
            "qwen2_moe",
            "mlp.shared_expert_gate.weight mlp.shared_expert.up_proj.weight mlp.experts.7.up_proj.weight",
        ),
    ],
)
def test_the_small_models_have_the_hubs_names(tmp_path, family, names):
    with edited_tensors(save_model(tmp_path, family)) as tensors:
        assert {f"model.layers.1.{name}" for name in names.split()} <= tensors.keys()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.language_model.norm.weight", "has language_model.model.norm.weight twice"),
        ("audio_tower.norm.weight", "has audio_tower.norm.weight, but config.json implies no such"),
    ],
)
def test_no_other_tensor_goes_unread(nested, tmp_path, name, message):
    with edited_tensors(folder := shutil.copytree(nested("gemma3"), tmp_path / "model")) as tensors:
        tensors[name] = torch.ones(96)
    with pytest.raises(UserError, match=re.escape(message)):
        make_runner(folder, "auto")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"num_local_experts": 5}, "implies 5 experts"), ({"intermediate_size": 100}, r"implies \(96, 100\)")],
)
def test_fused_experts_must_have_the_configs_shape(tmp_path, change, message):
    edit_config(save_model(tmp_path, "gpt_oss"), **change)
    with pytest.raises(UserError, match=message):
        make_runner(tmp_path, "auto")


def test_gpt_oss_in_mxfp4_gives_the_logits_of_transformers_unpacking(tmp_path):
    wide, packed = save_gpt_oss(tmp_path, intermediate_size=64)
    ours = in_chunks(make_runner(packed, "torch"), TOKENS, [39, 40])
    torch.testing.assert_close(ours, oracle_logits(wide, TOKENS, 2), atol=3e-4, rtol=0)
    assert (in_chunks(make_runner(packed, "auto"), TOKENS, [39, 40]) - ours).norm() < 0.05 * ours.norm()
