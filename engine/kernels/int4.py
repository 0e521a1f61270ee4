"""Rounds a matrix to 4-bit integers, with no data to calibrate on."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.matrix import NIBBLES, Matrix, pack_nibbles

ITEMS_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 24}  # on a CPU, what stays in the cache between the passes
GRID = 1024  # the search sums whole numbers, which is exact, so every device finds the same scales
# What a group's largest weight may become, before the codes are clamped to -8 to 7.
REACHES = (-7.0, -7.5, -8.0, -8.5, 7.0)


def rounded_to_int4(matrix: Matrix, group: int) -> Matrix:
    rows, inputs = matrix.shape
    values = matrix.values.new_empty(rows, inputs // 2, dtype=NIBBLES)
    scales = values.new_empty(rows, -(-inputs // group), dtype=torch.bfloat16)
    count = -(-ITEMS_AT_ONCE[values.device.type] // inputs)
    for first in range(0, rows, count):
        some = slice(first, first + count)
        wide = functional.pad(matrix.at(some).dense(torch.float32), (0, -inputs % group))
        groups = wide.unflatten(1, (-1, group))
        scales[some] = _best_scales(groups)
        codes = (groups / scales[some, :, None]).round_().clamp_(-8, 7).add_(8)
        values[some] = pack_nibbles(codes.flatten(1)[:, :inputs].to(NIBBLES))
    return Matrix(values, scales, group)


def _best_scales(groups: Tensor) -> Tensor:
    """Each reach gives some codes, and those a scale of least squared error. It takes the best of them."""
    least, most = groups.amin(2), groups.amax(2)
    largest = torch.where(most < -least, least, most.clamp(min=1e-30))
    whole = (groups / largest[..., None]).mul_(GRID).round_()
    best, merit = torch.zeros_like(largest), torch.full_like(largest, -1)
    for reach in REACHES:
        codes = (whole * (reach / GRID)).round_().clamp_(-8, 7)
        product = (codes * whole).sum(2)
        scale = product / codes.square_().sum(2).clamp_(min=1)
        best, merit = torch.where(scale * product > merit, scale, best), merit.maximum(scale * product)
    return torch.where(best == 0, 1, best) * largest / GRID
