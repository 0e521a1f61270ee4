"""Random matrices that are laid out as a checkpoint's would be, so that they meet the same kernels."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.matrix import EXPONENTS, FP8, LARGEST, NIBBLES, Matrix
from engine.models.quantization import Scheme

SPREAD = {4: 4.6, 8: 74.0}  # of a random code


def in_fp8(wide: Tensor, scheme: Scheme) -> Matrix:
    if not scheme.group:
        return Matrix(wide).quantized(FP8)
    height, width = scheme.height, scheme.group
    [largest] = functional.max_pool2d(wide.abs()[None], (height, width), ceil_mode=True)
    scales = (largest / LARGEST[FP8]).repeat_interleave(height, 0)[: len(wide)]
    values = (wide / scales.repeat_interleave(width, 1)[:, : wide.shape[1]]).to(FP8)
    return Matrix(values, scales, width, height)


def random_codes(scheme: Scheme, rows: int, columns: int, noise: torch.Generator) -> Matrix:
    def integers(low: int, high: int, dtype: torch.dtype, width: int) -> Tensor:
        return torch.randint(low, high, (rows, width), generator=noise, device=noise.device, dtype=dtype)

    groups, size = -(-columns // (scheme.group or columns)), columns**-0.5 / SPREAD[scheme.bits]
    values = integers(0, 256, NIBBLES, columns * scheme.bits // 8)
    matrix = Matrix(values if scheme.bits == 4 else values.view(torch.int8), group=scheme.group)
    scales = integers(4, 12, torch.float32, groups) / 8
    if scheme.format == "mxfp4":
        exponent = 127 + round(math.log2(size))
        return matrix._replace(scales=integers(exponent, exponent + 2, EXPONENTS, groups), fp4=True)
    if scheme.format == "nvfp4":
        return matrix._replace(scales=scales.to(FP8), factors=scales.new_full((rows, 1), size), fp4=True)
    matrix = matrix._replace(scales=(scales * size).to(torch.float16 if scheme.bits == 4 else torch.float32))
    if scheme.zeros:
        matrix = matrix._replace(zeros=integers(-1, 2, torch.int8, groups) + matrix.usual_zero)
    if scheme.ordered:  # the same for all matrices that take these inputs
        order = torch.randperm(columns, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
        matrix = matrix._replace(order=order, inputs=columns)
    return matrix
