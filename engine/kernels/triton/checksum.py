"""A page's checksum, as checksum.py defines it."""

import triton
import triton.language as tl

from engine.kernels import checksum

STEP = tl.constexpr(checksum.STEP)
FIRST_FACTOR = tl.constexpr(checksum.FIRST_FACTOR)
SECOND_FACTOR = tl.constexpr(checksum.SECOND_FACTOR)


@triton.jit
def mixed(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * FIRST_FACTOR
    x = (x ^ (x >> 27)) * SECOND_FACTOR
    return x ^ (x >> 31)


# `pages` may be any slice of a tensor, and must not cause a compilation while serving.
@triton.jit(do_not_specialize=["pages", "first_head"])
def checksum_layers(
    pool: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    first_head: int,
    HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program sums one layer of one head of one page."""
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    layer = pool + (tl.load(pages + index) * HEADS * LAYERS + part) * WORDS
    first_number = (part + first_head * LAYERS) * WORDS + 1
    total = tl.zeros([BLOCK], tl.uint64)
    for start in range(0, WORDS, BLOCK):
        at = start + tl.arange(0, BLOCK)
        word = tl.load(layer + at, at < WORDS, 0).to(tl.int64).to(tl.uint64)
        total += tl.where(at < WORDS, mixed(word + (first_number + at).to(tl.uint64) * STEP), 0)
    tl.store(out + index * HEADS * LAYERS + part, tl.sum(total).to(tl.int64))
