"""Turns a checkpoint's tensors into one rank's weights: cut, rounded, joined and packed, a few at a time."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError
from engine.kernels.interface import Kernels
from engine.kernels.matrix import FP8, Matrix
from engine.models.checkpoint.sharding import ALL, part
from engine.models.checkpoint.tensors import EMBEDDING, HEAD, is_projection
from engine.models.checkpoint.weights import Weights
from engine.models.config import Experts, ModelConfig
from engine.parallel.group import ALONE, Group


@dataclass(slots=True)
class Projection:
    kernels: Kernels[Any]
    weight: Any  # in the form that the kernel set packed it
    bias: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        out = self.kernels.linear(x, self.weight, x.dtype)
        return out if self.bias is None else out.add_(self.bias)


@dataclass
class WeightLoader:
    config: ModelConfig
    weights: Weights
    kernels: Kernels[Any]
    dtype: torch.dtype
    device: torch.device
    group: Group = ALONE

    def vector(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        return self.weights.vector(name)[self._part(name)[0]].to(self.device, dtype or self.dtype, copy=True)

    def matrix(self, name: str, dtype: torch.dtype | None = None) -> Matrix:
        return self._cut(name, *self._part(name), dtype or self.dtype)

    def exact_matrix(self, name: str) -> Matrix:
        """In the model's dtype if it is stored so, and otherwise in float32."""
        dtype = self.dtype if self.weights.is_stored_as(name, self.dtype) else torch.float32
        return Matrix(self.matrix(name, dtype).dense(dtype))

    def _cut(self, name: str, rows: slice, columns: slice, dtype: torch.dtype) -> Matrix:
        matrix = self.weights.matrix(name).at(rows)
        if (narrow := self._rounded_to(name)) and matrix.values.dtype != narrow:
            # Whole rows, so that the scales are the same for any number of ranks.
            matrix = matrix.to(self.device, matrix.values.dtype).quantized(narrow)
        rounds = self.config.fp8_activations and matrix.values.dtype == FP8 and is_projection(name)
        return matrix.columns(columns).to(self.device, dtype)._replace(rounds_inputs=rounds)

    def projection(self, prefix: str, *parts: str) -> Projection:
        """The parts' outputs side by side."""
        biases = [f"{prefix}.{part}.bias" for part in parts]
        # Where ranks divide the inputs they sum the outputs, which must have the bias once.
        once = self.group.shard.rank == 0 or self._part(f"{prefix}.{parts[0]}.weight")[1] == ALL
        bias = torch.cat([*map(self.vector, biases)]) if once and biases[0] in self.weights.shapes else None
        return Projection(self.kernels, self.kernels.pack(self._joined(prefix, parts)), bias)

    def stackable(self, prefix: str, experts: Experts) -> int:
        """How many shared experts are stored as the routed ones are: all or none, alike on every rank."""
        count = experts.n_shared_experts
        if not count or self.config.mlp_bias:
            return 0
        for name in ("gate_proj", "up_proj", "down_proj"):
            routed, (dtype, group) = (
                self._format(f"{prefix}.{owner}.{name}.weight") for owner in ("experts.0", "shared_experts")
            )
            if routed != (dtype, group) or (count > 1 and experts.moe_intermediate_size % (group or 1)):
                return 0
        return count

    def stack(self, prefix: str, experts: Experts, shared: int, *parts: str) -> Any:
        """The routed experts, and then `shared` more, which a checkpoint stores as one wide MLP."""

        def piece(name: str, index: int) -> Matrix:
            skip = index * experts.moe_intermediate_size
            rows, columns = (
                each if each == ALL else slice(each.start + skip, each.stop + skip)
                for each in self._part(f"{prefix}.experts.0.{name}.weight")
            )
            return self._cut(f"{prefix}.shared_experts.{name}.weight", rows, columns, self.dtype)

        def expert(index: int) -> Matrix:
            if index < experts.num_experts:
                return self._joined(f"{prefix}.experts.{index}", parts)
            return Matrix.joined([piece(name, index - experts.num_experts) for name in parts], self.dtype)

        try:
            stack = Matrix.stacked(experts.num_experts + shared, expert)
        except ValueError as error:
            raise UserError(
                f"{prefix}.experts: {error}. Use a checkpoint that treats a layer's experts alike."
            ) from None
        return self.kernels.pack(stack)

    def weight_bytes(self) -> int:
        """What this rank's weights will take, to within a few parts in a hundred."""
        if fallback := self.config.fallback:
            # On a CPU, packing a tied head makes a second copy of it.
            twice = self.config.tie_word_embeddings and self.device.type == "cpu"
            head = self.config.vocab_size * self.config.hidden_size
            return (fallback.parameters + twice * head) * self.dtype.itemsize
        total = 0.0
        for name, shape in self.weights.shapes.items():
            ours = zip(shape, self._part(name), strict=False)
            count = math.prod(len(range(size)[part]) for size, part in ours)
            narrow = self._rounded_to(name) or (FP8 if self.weights.is_fp8(name) else None)
            if narrow is None or (narrow == FP8 and not self.kernels.keeps_fp8) or "kv_b_proj" in name:
                total += count * self.dtype.itemsize
            else:
                block = narrow == FP8 and self.config.fp8 and self.config.fp8.block
                total += count * (1 + 4 / (block[1] if block else shape[1]))
        return int(total)

    def _joined(self, prefix: str, parts: tuple[str, ...]) -> Matrix:
        return Matrix.joined([self.matrix(f"{prefix}.{part}.weight") for part in parts], self.dtype)

    def _part(self, name: str) -> tuple[slice, slice]:
        return part(self.group.shard, self.config, name, self.weights.shapes[name])

    def _format(self, name: str) -> tuple[torch.dtype | None, int]:
        """The 8-bit type that a whole matrix will have, if any, and its `group`."""
        narrow = self._rounded_to(name)
        if self.weights.is_fp8(name) and narrow in (None, FP8):
            return FP8, self.weights.matrix(name).group
        return narrow, 0

    def _rounded_to(self, name: str) -> torch.dtype | None:
        # The output head is a fifth of a small model's reads, and int8 is fine enough for it.
        if self.config.quantization == "int8" and (is_projection(name) or name in (EMBEDDING, HEAD)):
            return torch.int8
        return FP8 if self.config.quantization == "fp8" and is_projection(name) else None
