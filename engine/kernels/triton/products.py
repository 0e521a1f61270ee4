"""The CUDA set's matrix products."""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.kernels.choices import Choices
from engine.kernels.matrix import Matrix
from engine.kernels.reference import TorchKernels
from engine.kernels.routing import Routing
from engine.kernels.triton import matmul, router, rowwise
from engine.kernels.triton.card import H100, Card

ROW_BLOCK = 1024
FEW_ROWS = 32  # for each matrix; up to here a GEMM only waits for memory


class Products(TorchKernels):
    def __init__(self, deterministic: bool = False, card: Card = H100) -> None:
        """`deterministic` gives up what suits a sum's order to the batch: cuBLAS, tiles and partitions."""
        self._deterministic, self._card, self.choices = deterministic, card, Choices()

    def linear(self, x: Tensor, weight: Matrix, out_dtype: torch.dtype) -> Tensor:
        if weight.scales is None:
            if weight.values.dim() == 2 and not self._deterministic:
                return super().linear(x, weight, out_dtype)
            x = x.to(weight.values.dtype)
        out = x.new_empty(len(x), weight.values.shape[:-1].numel(), dtype=out_dtype)
        self._matmul(x, weight, out)
        return out

    def route(self, x: Tensor, weight: Matrix, routing: Routing) -> tuple[Tensor, Tensor]:
        logits = x.new_empty(len(x), len(weight.values), dtype=torch.float32)
        self._matmul(x.to(weight.values.dtype), weight, logits)
        choices, size = routing.top_k + routing.shared, logits.shape[1] // routing.groups
        chosen, shares = x.new_empty(len(x), choices, dtype=torch.int64), logits.new_empty(len(x), choices)
        block_groups, block_size = next_power_of_2(routing.groups), next_power_of_2(size)
        router.route[(len(x),)](
            logits, routing.bias, chosen, shares, routing.scale,
            COUNT=routing.top_k, SHARED=routing.shared, GROUPS=routing.groups,
            OPEN_GROUPS=routing.open_groups, SIZE=size, NORMALIZE=routing.normalize,
            BLOCK_CHOICES=next_power_of_2(choices), BLOCK_GROUPS=block_groups, BLOCK_SIZE=block_size,
            num_warps=min(16, cdiv(block_groups * block_size, 512)),
        )  # fmt: skip
        return chosen, shares

    def experts(self, x: Tensor, gate_up: Matrix, down: Matrix, chosen: Tensor, shares: Tensor) -> Tensor:
        (tokens, count), (experts, width, inner_width) = chosen.shape, down.values.shape
        rows = tokens * count
        order, bounds = x.new_empty(rows, dtype=torch.int32), x.new_empty(experts, 2, dtype=torch.int32)
        inner, parts, out = x.new_empty(rows, inner_width), x.new_empty(rows, width), torch.empty_like(x)
        matmul.sort_rows[(experts,)](chosen, order, bounds, rows, BLOCK=ROW_BLOCK)
        self._matmul(x, gate_up, inner, order, bounds, gated=True)
        self._matmul(inner, down, parts, order, bounds)
        rowwise.mix[tokens, cdiv(width, ROW_BLOCK)](
            parts, shares, out, COUNT=count, WIDTH=width, BLOCK=ROW_BLOCK
        )
        return out

    def _matmul(
        self,
        x: Tensor,
        weight: Matrix,
        out: Tensor,
        order: Tensor | None = None,
        bounds: Tensor | None = None,
        *,
        gated: bool = False,
    ) -> None:
        *stack, outputs, inputs = weight.values.shape
        matrices, rows, routed = math.prod(stack), len(out), order is not None
        if self._deterministic or x.itemsize > 2:
            block_rows, block_out, block_in, warps, stages = 64, 64, 128 // x.itemsize, 4, 3
        elif rows <= FEW_ROWS * (matrices if routed else 1):
            block_rows, block_out, block_in, warps, stages = 16, 32, 128, 4, 5
        else:
            block_rows, block_out, block_in, warps, stages = 128, 128, 64, 8, 3
        if weight.group and weight.group % 16 == 0:
            block_in = math.gcd(block_in, weight.group)
        # Each expert in use may leave one tile partly empty.
        tiles = rows // block_rows + min(matrices, rows) if routed else cdiv(rows, block_rows)
        matmul.matmul[cdiv(outputs, block_out), tiles, 1 if routed else matrices](
            x, weight.values, weight.scales, out, order, bounds, rows,
            MATRICES=matrices, OUTPUTS=outputs, INPUTS=inputs, GROUP=weight.group, FAN=rows // len(x),
            GATED=gated, BLOCK_MATRICES=next_power_of_2(matrices),
            BLOCK_ROWS=block_rows, BLOCK_OUT=block_out, BLOCK_IN=block_in,
            num_warps=warps, num_stages=stages,
        )  # fmt: skip
