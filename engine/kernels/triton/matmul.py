"""The Triton GEMM: any format of weights, and a matrix for each head or expert.

Unless it is split, one program makes each sum, in the order of the inputs. A row's result then does not
depend on the other rows.
"""

import triton
import triton.language as tl

from engine.kernels.triton.codes import widened
from engine.kernels.triton.operands import fp8_scale


@triton.jit
def _routed_tile(
    order: tl.tensor,
    ends: tl.tensor,
    tile: tl.tensor,
    MATRICES: tl.constexpr,
    BLOCK_MATRICES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each expert's rows fill whole tiles in turn. Returns this tile's expert, rows, and which are real."""
    experts = tl.arange(0, BLOCK_MATRICES)
    starts = tl.load(ends + experts - 1, (experts > 0) & (experts < MATRICES), 0)
    stops = tl.load(ends + experts, experts < MATRICES, 0)
    tiles = tl.cdiv(stops - starts, BLOCK_ROWS)
    past = tl.cumsum(tiles, 0)
    expert = tl.sum((past <= tile).to(tl.int32))
    first = tl.sum(tl.where(experts == expert, starts + (tile - past + tiles) * BLOCK_ROWS, 0))
    places = first + tl.arange(0, BLOCK_ROWS)
    real = places < tl.sum(tl.where(experts == expert, stops, 0))
    return expert, tl.load(order + places, real, 0), real


@triton.jit
def _join_splits(
    total: tl.tensor, real: tl.tensor, partials: tl.tensor, arrivals: tl.tensor, split: tl.tensor, splits: int
) -> tuple[tl.tensor, tl.tensor]:
    """The last of a tile's programs to arrive adds up their sums, in order. The others keep no real rows."""
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    place = (tl.program_id(2) // splits * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0)
    place += tl.program_id(0)
    partials += place * splits * ROWS * COLUMNS
    within = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(partials + split * ROWS * COLUMNS + within, total, real[:, None])
    tl.debug_barrier()  # one thread announces the stores of all
    if tl.atomic_add(arrivals + place, 1, sem="acq_rel") == splits - 1:
        tl.store(arrivals + place, 0)  # for the next launch
        total = tl.zeros_like(total)
        for each in tl.range(splits, loop_unroll_factor=4 if ROWS <= 32 else 1):
            # Past the L1 cache, which does not see other multiprocessors' stores.
            total += tl.load(
                partials + each * ROWS * COLUMNS + within, real[:, None], 0.0, cache_modifier=".cg"
            )
    else:
        real = tl.zeros_like(real)
    return total, real


@triton.jit(do_not_specialize=["stride", "tokens", "splits"])
def matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    sources_of_columns: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    stride: int,
    order: tl.tensor,
    ends: tl.tensor,
    tokens: int,
    partials: tl.tensor,
    arrivals: tl.tensor,
    splits: int,
    MATRICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    X_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    FP4: tl.constexpr,
    INPUT_GROUP: tl.constexpr,
    FAN: tl.constexpr,
    GATED: tl.constexpr,
    ONE_SCALE: tl.constexpr,
    BLOCK_MATRICES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One program for each block of outputs, tile of rows, split of the inputs and, without `order`, head.

    GROUP is as in `Matrix`, but `scales` is [matrix][group][output]. FAN neighbouring rows of `out` share one
    of `x`. With GATED the weight is [gate | up], and the result is SiLU(gate) times up.

    With a SPAN, `widened` makes each step's weights. `row_scales` and `sources_of_columns` are then the
    matrix's `factors` and `order`, and INPUTS counts its columns, where X_WIDTH counts those of `x`.

    With `factors`, `prepare` has rounded `x` to FP8. With an INPUT_GROUP and no factors, each step does.
    ONE_SCALE says that it is rounded, and that a step's weights, or all gates and all ups, share a scale.
    """
    # Programs that run together share rows and weights in the L2 cache.
    tile, block = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    if order is not None:
        matrix, rows, real = _routed_tile(order, ends, tile, MATRICES, BLOCK_MATRICES, BLOCK_ROWS)
        if matrix >= MATRICES:  # the grid is sized for the worst routing
            return
    else:
        matrix, each = tl.program_id(2) // splits, tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        rows, real = each * MATRICES + matrix, each < tokens

    outputs = block * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    # Gates and ups alternate, so that one tile has both of a pair.
    lines = outputs // 2 + outputs % 2 * (OUTPUTS // 2) if GATED else outputs
    lines = tl.where(outputs < OUTPUTS, lines, 0)[:, None]
    ITEMS: tl.constexpr = INPUTS // 2 if weight.dtype.element_ty == tl.uint8 else INPUTS
    lines_of_weight = weight + (matrix.to(tl.int64) * OUTPUTS + lines) * ITEMS
    first_scale = matrix.to(tl.int64) * OUTPUTS * (tl.cdiv(INPUTS, GROUP) if GROUP else 1)
    if zeros is not None:
        zeros += first_scale + lines
    row_scale = tl.load(row_scales + matrix * OUTPUTS + lines) if row_scales is not None else None
    if scales is not None:
        scales += first_scale
        scales += block * (BLOCK_OUT // 2 if GATED else BLOCK_OUT) if ONE_SCALE else lines
    sources = tl.where(real, rows // FAN, 0)[None, :]
    rows_of_x = x + sources.to(tl.int64) * X_WIDTH

    # The weight is the left operand, the one that Hopper takes from registers, where 8 bits are widened.
    total = tl.zeros([BLOCK_OUT, BLOCK_ROWS], tl.float32)
    split, steps = tl.program_id(2) % splits, tl.cdiv(INPUTS, BLOCK_IN)
    # Given here, the stages also fetch scales ahead, and not only the operands.
    for step in tl.range(steps * split // splits, steps * (split + 1) // splits, num_stages=STAGES):
        first = step * BLOCK_IN
        inputs = first + tl.arange(0, BLOCK_IN)
        inside = (inputs < INPUTS) | (INPUTS % BLOCK_IN == 0)
        places, given = inputs, inside
        if sources_of_columns is not None:
            places = tl.load(sources_of_columns + matrix * INPUTS + inputs, inside, -1)
            given = places >= 0
        right = tl.load(rows_of_x + places[:, None], real[None, :] & given[:, None], 0.0)
        if SPAN:
            left = widened(
                lines_of_weight, scales, zeros, row_scale, first, OUTPUTS, INPUTS, GROUP, SPAN, FP4, BLOCK_IN
            )
        else:
            left = tl.load(lines_of_weight + inputs[None, :], inside[None, :], 0.0)
        if SPAN:
            total = tl.dot(left.to(right.dtype), right, total, "ieee")
        elif GROUP == 0:
            if left.dtype == tl.float32:
                right = right.to(tl.float32)
            # Hopper adds FP8 products in some 14 bits, so each step's sum is carried on in float32.
            SHORT: tl.constexpr = BLOCK_IN if factors is not None else 0
            total = tl.dot(left.to(right.dtype), right, total, "ieee", max_num_imprecise_acc=SHORT)
        elif ONE_SCALE:
            scale = tl.load(scales + first // GROUP * OUTPUTS)
            if GATED:
                of_ups = tl.load(scales + first // GROUP * OUTPUTS + OUTPUTS // 2)
                scale = tl.where(tl.arange(0, BLOCK_OUT)[:, None] % 2 == 0, scale, of_ups)
            scale *= tl.load(factors + first // INPUT_GROUP * stride + sources)
            # With the rows on the left, a thread has only two of them, and so few scales to keep.
            total += tl.dot(right.T, left.T).T * scale
        else:
            if factors is not None:
                factor = tl.load(factors + first // INPUT_GROUP * stride + sources)
            elif INPUT_GROUP:
                factor, inverse = fp8_scale(tl.max(tl.abs(right.to(tl.float32)), 0)[None, :])
                right = (right.to(tl.float32) * inverse).to(tl.float8e4nv)
            if GROUP % BLOCK_IN == 0:
                scale = tl.load(scales + first // GROUP * OUTPUTS)
                product = tl.dot(left.to(right.dtype), right, input_precision="ieee") * scale
            else:
                groups = tl.minimum(inputs, INPUTS - 1)[None, :] // GROUP
                scaled = left.to(tl.float32) * tl.load(scales + groups * OUTPUTS)
                right = right.to(out.dtype.element_ty) if INPUT_GROUP else right
                product = tl.dot(scaled.to(right.dtype), right, input_precision="ieee")
            total += product * factor if INPUT_GROUP else product
    if scales is not None and GROUP == 0 and SPAN == 0:
        total *= tl.load(scales)
        if factors is not None:
            total *= tl.load(factors + sources)

    result = tl.trans(total)
    if arrivals is not None and splits > 1:
        result, real = _join_splits(result, real, partials, arrivals, split, splits)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [BLOCK_ROWS, BLOCK_OUT // 2, 2]))
        result = gate * tl.sigmoid(gate) * up
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    columns = (block * result.shape[1] + tl.arange(0, result.shape[1]))[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * WIDTH + columns, result, real[:, None] & (columns < WIDTH))
