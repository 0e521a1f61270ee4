"""Small models of architectures that run through transformers."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models import TINY

# By model_type, what a small model needs beyond TINY to show its parts.
ARCHITECTURES = {
    "phi": {"qk_layernorm": True},
    "olmo": {"clip_qkv": 2.0},
    "cohere": {"use_qk_norm": True, "logit_scale": 0.5},
    "granite": {"attention_multiplier": 0.4, "residual_multiplier": 0.7, "logits_scaling": 3.0},
    "stablelm": {"use_qkv_bias": True, "use_parallel_residual": True},
}


def small_config(kind, **changes):
    settings = TINY | {"pad_token_id": None, "bos_token_id": None} | ARCHITECTURES.get(kind, {}) | changes
    return AutoConfig.for_model(kind, **copy.deepcopy(settings))


def save_small(folder, kind, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(small_config(kind, **changes))
    for tensor in model.parameters():
        if tensor.dim() == 1:  # norms and biases start as constants, which would hide a mix-up
            tensor.data += torch.randn_like(tensor) * 0.2
    model.save_pretrained(folder)
    return folder
