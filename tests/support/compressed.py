"""Checkpoints that the compressed-tensors library quantizes, packs and describes."""

import shutil

import torch
from compressed_tensors import ModelCompressor, QuantizationConfig
from compressed_tensors.quantization import apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

IGNORED = ("lm_head", "re:.*embed_tokens", r"re:.*\.(gate|router)$")


def scheme(preset, targets=("Linear",), **weights):
    found = preset_name_to_scheme(preset, list(targets))
    found.weights = type(found.weights)(**found.weights.model_dump() | weights)
    return found


def save_compressed(source, *schemes, ignore=IGNORED):
    """Returns a quantized copy. The model itself gets the weights that the library unpacks from that."""
    folder = shutil.copytree(source, source.with_name(f"{source.name}-compressed"))
    wide = load_file(source / "model.safetensors")
    model = _linear_modules(wide)
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module, module.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(folder)
    others = {name: each for name, each in wide.items() if each.dim() != 2}
    save_file(others | model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    compressor.decompress_model(model)
    unpacked = {name: each.float() for name, each in model.state_dict().items() if name in wide}
    save_file(others | unpacked, source / "model.safetensors", {"format": "pt"})
    return folder


def _linear_modules(tensors):
    """transformers fuses a layer's experts. Quantizers take them apart again, as they are in the files."""
    model = torch.nn.Module()
    for name, weight in tensors.items():
        if weight.dim() == 2:
            *path, last, _ = name.split(".")
            parent = model
            for each in path:
                if not hasattr(parent, each):
                    parent.add_module(each, torch.nn.Module())
                parent = getattr(parent, each)
            parent.add_module(last, torch.nn.Linear(*reversed(weight.shape), bias=False))
            getattr(parent, last).weight.data = weight.clone()
    return model.requires_grad_(False)


def _calibrate(module, weights):
    """By the least and the most of each group."""
    weight, factor = module.weight.data, None
    groups = weight.reshape(*module.weight_scale.shape, -1)
    if hasattr(module, "weight_global_scale"):
        # A power of two, since the library unpacks in bfloat16, which then rounds nothing.
        factor = module.weight_global_scale.data = generate_gparam(*weight.aminmax()).log2().floor().exp2()
    scales, zeros = calculate_qparams(*groups.aminmax(dim=-1), weights, factor)
    module.weight_scale.data = scales.float()
    if not weights.symmetric:
        module.weight_zero_point.data = zeros
