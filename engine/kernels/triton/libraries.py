"""torch's own fast products, and where each runs without the host, so that a graph can capture it."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.matrix import INPUT_GROUP, Matrix
from engine.kernels.triton.card import Card

ROW_ALIGNMENT = 4  # cuBLAS takes scales by block only for a multiple of so many rows
CUDA = tuple(map(int, (torch.version.cuda or "0").split(".")))


class Rounded(NamedTuple):
    """Inputs in FP8. Both parts have room for a multiple of ROW_ALIGNMENT rows."""

    values: Tensor  # [row][input]
    factors: Tensor  # [group][row]


def has_cublas(x: Tensor, weight: Matrix, out_dtype: torch.dtype) -> bool:
    """Only a GPU gives float32 sums of narrower numbers."""
    plain = weight.scales is None and weight.values.dtype == x.dtype
    return plain and (out_dtype == x.dtype or (x.is_cuda and weight.values.dim() == 2))


def cublas(x: Tensor, weight: Matrix, out_dtype: torch.dtype) -> Tensor:
    matrix = weight.values.mT
    if matrix.dim() == 2:
        return torch.mm(x, matrix) if out_dtype == x.dtype else torch.mm(x, matrix, out_dtype=out_dtype)
    out = x.new_empty(len(x), len(matrix), matrix.shape[2])
    torch.bmm(x.view(len(x), len(matrix), -1).transpose(0, 1), matrix, out=out.transpose(0, 1))
    return out.flatten(1)


def has_scaled_mm(x: Tensor, weight: Matrix, out_dtype: torch.dtype, card: Card) -> bool:
    *stack, outputs, inputs = weight.values.shape
    if not (x.is_cuda and weight.rounds_inputs) or stack or out_dtype == torch.float32 or outputs % 16:
        return False
    if not weight.group:
        return inputs % 16 == 0
    return (
        weight.group == INPUT_GROUP
        and inputs % INPUT_GROUP == 0
        and card.capability[0] == 9
        and CUDA >= (12, 9)
    )


def scaled_mm(x: Rounded, weight: Matrix, out_dtype: torch.dtype) -> Tensor:
    """With the rows that pad `x`. Its fast accumulation stays off, since that is a lower precision."""
    assert weight.scales is not None
    # torch wants the scales of a row each with the strides of a plain column.
    factors = x.factors.mT if weight.group else x.factors.view(-1, 1)
    scales = weight.scales.mT if weight.group else weight.scales.view(1, -1)
    return torch._scaled_mm(x.values, weight.values.mT, factors, scales, out_dtype=out_dtype)


def has_grouped_mm(x: Tensor, gate_up: Matrix, down: Matrix, card: Card) -> bool:
    """On other cards and types, torch reads each expert's count of rows on the host."""
    experts, width, inner = down.values.shape
    narrow = x.dtype == gate_up.values.dtype == down.values.dtype == torch.bfloat16
    return (
        x.is_cuda
        and narrow
        and card.capability[0] in (9, 10)
        and experts < 1024
        and width % 8 == inner % 8 == 0
    )


def grouped_mm(x: Tensor, weight: Matrix, ends: Tensor) -> Tensor:
    """The rows of `x` are sorted by expert."""
    return torch._grouped_mm(x, weight.values.mT, ends)
