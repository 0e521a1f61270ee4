"""A weight matrix, in the model's dtype or in 8 bits with scales."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
LARGEST = {torch.int8: 127.0, FP8: 448.0}
ROWS_AT_ONCE = 1024  # bounds the float32 copy that a conversion makes
INPUT_GROUP = 128


class Matrix(NamedTuple):
    """A weight is its value times the scale of its row and group. A stack has one more axis in front."""

    values: Tensor  # [outputs][inputs]
    scales: Tensor | None = None  # [outputs][groups], in float32
    group: int = 0  # how many inputs share a scale; 0 for all of them
    height: int = 1  # how many rows are known to have equal scales, as in a checkpoint's blocks
    rounds_inputs: bool = False  # to FP8, as `round_to_fp8` does. Only for values in FP8

    @property
    def input_group(self) -> int:
        """How many rounded inputs share a scale; 0 for all of them."""
        return INPUT_GROUP if self.group else 0

    @classmethod
    def joined(cls, parts: list["Matrix"], dtype: torch.dtype) -> "Matrix":
        """The rows of all parts. If they are not stored alike, they are all widened to `dtype`."""
        if len(parts) == 1:
            return parts[0]
        scales = [part.scales for part in parts if part.scales is not None]
        if len(scales) < len(parts) or len({part.group for part in parts}) > 1:
            return cls(torch.cat([part.dense(dtype) for part in parts]))
        values = torch.cat([part.values for part in parts])
        height = math.gcd(*(part.height for part in parts), *(len(part.values) for part in parts[:-1]))
        return parts[0]._replace(values=values, scales=torch.cat(scales), height=height)

    @classmethod
    def stacked(cls, count: int, make: Callable[[int], "Matrix"]) -> "Matrix":
        """Only one member exists beside the stack at any time."""
        first, height = make(0), 0
        values = first.values.new_empty(count, *first.values.shape)
        scales = None if first.scales is None else first.scales.new_empty(count, *first.scales.shape)
        for index in range(count):
            each = make(index) if index else first
            if (each.values.dtype, each.group) != (values.dtype, first.group):
                raise ValueError(f"number {index} is not quantized as number 0 is")
            values[index], height = each.values, math.gcd(height, each.height)
            if scales is not None and each.scales is not None:
                scales[index] = each.scales
        return first._replace(values=values, scales=scales, height=height)

    def at(self, index: int | slice | Tensor) -> "Matrix":
        """Some rows of a matrix, or one matrix of a stack."""
        # Not every device can index 8-bit floats.
        values = self.values.view(torch.uint8)[index].view(self.values.dtype)
        scales = None if self.scales is None else self.scales[index]
        height = math.gcd(self.height, index.start or 0) if isinstance(index, slice) else 1
        return self._replace(values=values, scales=scales, height=height)

    def columns(self, part: slice) -> "Matrix":
        """A part that starts inside a group gets smaller groups."""
        values = self.values[:, part]
        if self.scales is None or not self.group:
            return self._replace(values=values)
        start, stop, _ = part.indices(self.values.shape[1])
        group = math.gcd(self.group, start)
        scales = self.scales[:, torch.arange(start, stop, group) // self.group]
        return self._replace(values=values, scales=scales, group=group)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Matrix":
        """Contiguous, and a copy unless it is so already on a CPU. Values with scales keep their 8 bits."""
        dtype = dtype if self.scales is None else self.values.dtype
        values = self.values
        if not (device.type == "cpu" and values.is_cpu and values.dtype == dtype and values.is_contiguous()):
            values = torch.empty(values.shape, dtype=dtype, device=device).copy_(values)
        scales = None if self.scales is None else self.scales.to(device).contiguous()
        return self._replace(values=values, scales=scales)

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values.to(dtype)
        scales = self.scales.repeat_interleave(self.group or 1, -1)[..., : self.values.shape[-1]]
        return (self.values.float() * scales).to(dtype)

    def quantized(self, dtype: torch.dtype) -> "Matrix":
        """Rounded to int8 or FP8, with one scale for each row."""
        values = torch.empty_like(self.values, dtype=dtype)
        scales = values.new_empty(len(values), 1, dtype=torch.float32)
        for first in range(0, len(values), ROWS_AT_ONCE):
            rows = slice(first, first + ROWS_AT_ONCE)
            wide = self.at(rows).dense(torch.float32)
            scales[rows] = wide.abs().amax(1, keepdim=True).clamp(min=1e-30) / LARGEST[dtype]
            scaled = wide / scales[rows]
            values[rows] = scaled if dtype.is_floating_point else scaled.round_()
        return Matrix(values, scales)


def round_to_fp8(x: Tensor, inputs: int, group: int) -> Tensor:
    """What is left of `x` after FP8, in its own dtype. Each run of `inputs` is cut into groups.

    A group's scale is the power of two that brings its largest number to between 128 and 256. That only
    shifts the range, so all but the smallest numbers round alike however ranks divide a row.
    """
    group = group or inputs
    groups = functional.pad(x.reshape(-1, inputs).float(), (0, -inputs % group)).unflatten(1, (-1, group))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=1e-30)
    scales = (largest.view(torch.int32) & 0x7F800000).view(torch.float32) / 128  # its exponent alone
    rounded: Tensor = (groups / scales).to(FP8).float() * scales
    return rounded.flatten(1)[:, :inputs].to(x.dtype).reshape(x.shape).contiguous()
