"""gpt-oss with its experts in MXFP4. transformers can unpack those without a GPU, but cannot pack them."""

import shutil

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.models import edit_config, edited_tensors, save_model

SPARED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def save_gpt_oss(folder, intermediate_size):
    """Returns a model as transformers unpacks some random codes, and the same model with those codes."""
    wide = save_model(folder / "wide", "gpt_oss", intermediate_size=intermediate_size)
    packed = shutil.copytree(wide, folder / "packed")
    with edited_tensors(wide) as unpacked, edited_tensors(packed) as tensors:
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    edit_config(packed, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": SPARED})
    return wide, packed
