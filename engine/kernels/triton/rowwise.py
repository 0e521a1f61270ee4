"""The Triton kernels that treat each token's row alone."""

import triton
import triton.language as tl


@triton.jit
def add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: float,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64)
    at = row * WIDTH + columns
    total = tl.load(residual + row * STRIDE + columns, inside, 0.0)
    if ADD:
        total = (total.to(tl.float32) + tl.load(x + at, inside, 0.0).to(tl.float32)).to(total.dtype)
        tl.store(residual + at, total, inside)
    wide = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / WIDTH + epsilon)
    tl.store(out + at, wide * scale * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)


@triton.jit
def silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def norm_heads(
    x: tl.tensor,
    weight: tl.tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    at, inside = heads * DIM + dims, (heads < HEADS) & (dims < DIM)
    row = x + tl.program_id(0).to(tl.int64) * WIDTH
    wide = tl.load(row + at, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide, 1) / DIM + epsilon)[:, None]
    tl.store(row + at, wide * scale * tl.load(weight + at, inside, 0.0).to(tl.float32), inside)


@triton.jit
def mix(
    parts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums a token's parts in order, each times its share. Atomic adds would have no order."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(COUNT):
        each = tl.load(parts + (row * COUNT + part) * WIDTH + columns, columns < WIDTH, 0.0)
        total += each.to(tl.float32) * tl.load(shares + row * COUNT + part)
    tl.store(out + row * WIDTH + columns, total, columns < WIDTH)
