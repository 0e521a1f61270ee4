"""Loads transformers' module, and hands its plain products to our kernels."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from common.hub import read_json
from engine.kernels.interface import Kernels
from engine.kernels.matrix import Matrix
from engine.models.config import ModelConfig
from engine.models.survey.plug import Unserved, class_and_config, matrix_of

FAULTS = {
    "missing_keys": "its files lack",
    "unexpected_keys": "its layers have no place for",
    "mismatched_keys": "its files have another shape for",
}


def load_module(folder: Path, dtype: torch.dtype, device: torch.device, *, dummy: bool) -> Any:
    """With transformers' own attention, until it is plugged in."""
    model_class, config = class_and_config(read_json(folder / "config.json"))
    options = {"attn_implementation": "eager", "dtype": dtype}
    if dummy:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            return model_class._from_config(config, **options).eval().requires_grad_(False)
    module, report = model_class.from_pretrained(
        folder, config=config, generation_config=GenerationConfig(), use_safetensors=True,
        local_files_only=True, trust_remote_code=False, ignore_mismatched_sizes=True,
        output_loading_info=True, **options,
    )  # fmt: skip
    for kind, fault in FAULTS.items():
        if names := sorted(each if isinstance(each, str) else each[0] for each in report[kind]):
            raise Unserved(f"{fault} {len(names)} of the tensors, such as {names[0]}")
    return module.to(device).requires_grad_(False)


@contextlib.contextmanager
def in_float32(module: nn.Module) -> Iterator[None]:
    """Each layer is widened only while it runs, so this needs little more memory."""
    stored: dict[Tensor, Tensor] = {}

    def widen(part: nn.Module, _: object) -> None:
        for each in (*part.parameters(), *part.buffers()):
            if each.is_floating_point():
                each.data = stored.setdefault(each, each.data).float()

    def restore(*_: object) -> None:
        for each, narrow in stored.items():
            each.data = narrow
        stored.clear()

    with contextlib.ExitStack() as hooks:
        for part in _layers(module):
            hooks.enter_context(part.register_forward_pre_hook(widen))
            hooks.enter_context(part.register_forward_hook(restore, always_call=True))
        yield


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_stack = any(isinstance(each, PreTrainedModel) for each in child.modules())
        yield from _layers(child) if is_stack or isinstance(child, nn.ModuleList) else [child]


class Product(nn.Module):
    def __init__(self, kernels: Kernels[Any], weight: Tensor, bias: Tensor | None, out: torch.dtype) -> None:
        super().__init__()
        self._kernels, self._packed, self._out = kernels, kernels.pack(Matrix(weight.contiguous())), out
        self.out_features, self.in_features = weight.shape
        self.weight, self.bias = weight.new_empty(0), bias  # some modules ask for the weight's dtype

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(x.shape[:-1].numel(), self.in_features).to(self.weight.dtype).contiguous()
        if not len(rows):  # as for an expert that no token chose
            return x.new_empty(*x.shape[:-1], self.out_features)
        out = self._kernels.linear(rows, self._packed, self._out)
        return (out if self.bias is None else out.add_(self.bias)).view(*x.shape[:-1], -1)


def pack_products(module: Any, config: ModelConfig, kernels: Kernels[Any], dtype: torch.dtype) -> None:
    """Only those of the shapes that the kernels were checked on."""
    assert config.fallback
    head = module.get_output_embeddings()
    for name in [name for name, _ in module.named_modules()]:  # names, so that each old weight is let go
        part = module.get_submodule(name)
        shapes = [(config.vocab_size, config.hidden_size)] if part is head else config.fallback.products
        if (weight := matrix_of(part)) is not None and weight.shape in shapes and weight.dtype == dtype:
            out = torch.float32 if part is head else dtype
            module.set_submodule(name, Product(kernels, weight, part.bias, out))
    for each in (*module.parameters(), *module.buffers()):
        if each.is_cpu:  # it may be a view of the checkpoint's file, which can be overwritten
            each.data = each.data.clone()
