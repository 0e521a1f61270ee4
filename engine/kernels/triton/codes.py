"""Widens one step of a matrix of 4-bit codes, or of integers with zero points or an order, in registers."""

import triton
import triton.language as tl


@triton.jit
def _scale_values(scales: tl.tensor) -> tl.tensor:
    """A byte with no sign is an exponent, and one with a sign has the bits of an FP8 number."""
    if scales.dtype == tl.uint8:
        values = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif scales.dtype == tl.int8:
        values = (scales.to(tl.int16) << 7 & -0x4080).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        values = scales.to(tl.float32)
    return values


@triton.jit
def _code_values(codes: tl.tensor, FP4: tl.constexpr) -> tl.tensor:
    """By their bits, since a GPU converts integers at a fraction of the speed at which it adds.

    An FP4 code is then 2^14 too small, and an integer 2^23 too large.
    """
    if FP4:
        values = (
            ((codes & 7) << 9 | (codes & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        )
    else:
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True)
    return values


@triton.jit
def widened(
    lines: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scale: tl.tensor,
    first: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    FP4: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> tl.tensor:
    """In float32, as `Matrix.dense` has them. Each run of SPAN columns lies within one group.

    The pointers are each a column of them, one for each output. Columns past the end get finite values.
    """
    BLOCK_OUT: tl.constexpr = lines.shape[0]
    NIBBLES: tl.constexpr = lines.dtype.element_ty == tl.uint8
    if NIBBLES:
        items = first // 2 + tl.arange(0, BLOCK_IN // 2)[None, :]
        pairs = tl.load(lines + items, (items < INPUTS // 2) | (INPUTS % BLOCK_IN == 0), 0).to(tl.int32)
        values = _code_values(tl.interleave(pairs & 15, pairs >> 4), FP4)
    else:
        items = first + tl.arange(0, BLOCK_IN)[None, :]
        values = tl.load(lines + items, (items < INPUTS) | (INPUTS % BLOCK_IN == 0), 0).to(tl.float32)
    values = tl.reshape(values, [BLOCK_OUT, BLOCK_IN // SPAN, SPAN])

    starts = tl.minimum(first + tl.arange(0, BLOCK_IN // SPAN) * SPAN, INPUTS - 1)[None, :]
    groups = starts // (GROUP if GROUP else INPUTS) * OUTPUTS
    scale = _scale_values(tl.load(scales + groups))
    if row_scale is not None:
        scale *= row_scale
    if FP4:
        scale *= 16384.0
    elif zeros is not None:
        values -= (tl.load(zeros + groups).to(tl.float32) + (8388608.0 if NIBBLES else 0.0))[:, :, None]
    elif NIBBLES:
        values -= 8388616.0  # 2^23, and the usual zero
    return tl.reshape(values * scale[:, :, None], [BLOCK_OUT, BLOCK_IN])
