"""The Triton GEMM, for what cuBLAS cannot do: 8-bit weights, and a matrix for each head or expert.

One program makes each sum, in the order of the inputs, so a row's result does not depend on other rows.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def sort_rows(chosen: tl.tensor, order: tl.tensor, bounds: tl.tensor, rows: int, BLOCK: tl.constexpr) -> None:
    """One program for each expert. It lists its rows in `order`, and their start and end in `bounds`."""
    expert, at = tl.program_id(0), 0
    for first in range(0, rows, BLOCK):
        each = first + tl.arange(0, BLOCK)
        at += tl.sum((tl.load(chosen + each, each < rows, expert) < expert).to(tl.int32))
    tl.store(bounds + 2 * expert, at)
    for first in range(0, rows, BLOCK):
        each = first + tl.arange(0, BLOCK)
        ours = tl.load(chosen + each, each < rows, -1) == expert
        tl.store(order + at + tl.cumsum(ours.to(tl.int32), 0) - 1, each, ours)
        at += tl.sum(ours.to(tl.int32))
    tl.store(bounds + 2 * expert + 1, at)


@triton.jit
def _routed_tile(
    order: tl.tensor,
    bounds: tl.tensor,
    tile: tl.tensor,
    MATRICES: tl.constexpr,
    BLOCK_MATRICES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each expert's rows fill whole tiles in turn. Returns this tile's expert, rows, and which are real."""
    experts = tl.arange(0, BLOCK_MATRICES)
    starts = tl.load(bounds + 2 * experts, experts < MATRICES, 0)
    ends = tl.load(bounds + 2 * experts + 1, experts < MATRICES, 0)
    tiles = tl.cdiv(ends - starts, BLOCK_ROWS)
    past = tl.cumsum(tiles, 0)
    expert = tl.sum((past <= tile).to(tl.int32))
    first = tl.sum(tl.where(experts == expert, starts + (tile - past + tiles) * BLOCK_ROWS, 0))
    places = first + tl.arange(0, BLOCK_ROWS)
    real = places < tl.sum(tl.where(experts == expert, ends, 0))
    return expert, tl.load(order + places, real, 0), real


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    tokens: int,
    MATRICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    FAN: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_MATRICES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> None:
    """One program for each block of outputs, tile of rows and, without `order`, head.

    GROUP is as in `Matrix`. FAN neighbouring rows of `out` share one of `x`. With GATED the weight is
    [gate | up], and the result is SiLU(gate) times up.
    """
    # Programs that run together share rows and weights in the L2 cache.
    tile, block = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    if order is not None:
        matrix, rows, real = _routed_tile(order, bounds, tile, MATRICES, BLOCK_MATRICES, BLOCK_ROWS)
        if matrix >= MATRICES:  # the grid is sized for the worst routing
            return
    else:
        matrix, each = tl.program_id(2), tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        rows, real = each * MATRICES + matrix, each < tokens

    outputs = block * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    # Gates and ups alternate, so that one tile has both of a pair.
    lines = outputs // 2 + outputs % 2 * (OUTPUTS // 2) if GATED else outputs
    lines = (matrix.to(tl.int64) * OUTPUTS + tl.where(outputs < OUTPUTS, lines, 0))[:, None]
    rows_of_x = x + (rows // FAN).to(tl.int64)[None, :] * INPUTS
    # The weight is the left operand, the one that Hopper takes from registers, where 8 bits are widened.
    total = tl.zeros([BLOCK_OUT, BLOCK_ROWS], tl.float32)
    for first in range(0, INPUTS, BLOCK_IN):
        inputs = first + tl.arange(0, BLOCK_IN)
        right = tl.load(rows_of_x + inputs[:, None], real[None, :] & (inputs < INPUTS)[:, None], 0.0)
        left = tl.load(weight + lines * INPUTS + inputs[None, :], (inputs < INPUTS)[None, :], 0.0)
        if GROUP == 0:
            total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
        elif GROUP % BLOCK_IN == 0:
            scale = tl.load(scales + lines * tl.cdiv(INPUTS, GROUP) + first // GROUP)
            total += tl.dot(left.to(right.dtype), right, input_precision="ieee") * scale
        else:
            groups = tl.minimum(inputs, INPUTS - 1)[None, :] // GROUP
            scaled = left.to(tl.float32) * tl.load(scales + lines * tl.cdiv(INPUTS, GROUP) + groups)
            total = tl.dot(scaled.to(right.dtype), right, total, input_precision="ieee")
    if scales is not None and GROUP == 0:
        total *= tl.load(scales + lines)

    result = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [BLOCK_ROWS, BLOCK_OUT // 2, 2]))
        result = gate * tl.sigmoid(gate) * up
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    columns = (block * result.shape[1] + tl.arange(0, result.shape[1]))[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * WIDTH + columns, result, real[:, None] & (columns < WIDTH))
