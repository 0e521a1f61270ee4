"""The Triton kernels that rotate queries and keys, and put a step's KV into its pages.

`cache` points at one layer's keys in page 0, head 0. Strides count items.
"""

import triton
import triton.language as tl


@triton.jit
def _put(target: tl.tensor, items: tl.tensor, mask: tl.tensor) -> None:
    if target.dtype.element_ty == tl.float8e4nv:
        items = tl.clamp(items.to(tl.float32), -448.0, 448.0)
    tl.store(target, items.to(target.dtype.element_ty), mask)


@triton.jit
def _angles(rotation: tl.tensor, HALF: tl.constexpr, BLOCK_HALF: tl.constexpr) -> tuple[tl.tensor, ...]:
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    at = rotation + tl.program_id(0).to(tl.int64) * 2 * HALF + pairs
    return pairs, tl.load(at, pairs < HALF, 0.0), tl.load(at + HALF, pairs < HALF, 0.0)


@triton.jit
def _rotate(
    origin: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor | None,
    cosine: tl.tensor,
    sine: tl.tensor,
    mask: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    kind = origin.dtype.element_ty
    low = tl.load(origin, mask, 0.0).to(tl.float32)
    high = tl.load(origin + HALF, mask, 0.0).to(tl.float32)
    if scales is not None:  # the two of a pair have the same
        factor = 1 / tl.load(scales, mask, 1.0)
        low, high = (low * factor).to(kind).to(tl.float32), (high * factor).to(kind).to(tl.float32)
    _put(target, (low * cosine - high * sine).to(kind), mask)
    _put(target + HALF, (high * cosine + low * sine).to(kind), mask)


@triton.jit(do_not_specialize=["slots"])
def rotate_and_cache(
    qkv: tl.tensor,
    cache: tl.tensor,
    rotation: tl.tensor | None,
    slots: tl.tensor,
    head_stride: int,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """One program for each token and KV head. A head's first 2 * HALF items turn, the queries' in place."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = qkv + token * (GROUP + 2) * KV_HEADS * DIM
    if HALF:
        pairs, cosine, sine = _angles(rotation, HALF, BLOCK_HALF)
        members, inside = tl.arange(0, BLOCK_GROUP)[:, None], pairs < HALF
        queries = row + (kv_head * GROUP + members) * DIM + pairs
        _rotate(queries, queries, None, cosine, sine, inside & (members < GROUP), HALF)

    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:  # not a graph's padding
        key, dims = row + (GROUP * KV_HEADS + kv_head) * DIM, tl.arange(0, BLOCK_DIM)
        kept = cache + (slot // PAGE_SIZE * KV_HEADS + kv_head) * head_stride + slot % PAGE_SIZE * DIM
        if HALF:
            _rotate(key + pairs, kept + pairs, None, cosine, sine, inside, HALF)
        if 2 * HALF < DIM:
            unturned = (dims >= 2 * HALF) & (dims < DIM)
            _put(kept + dims, tl.load(key + dims, unturned), unturned)
        _put(kept + PAGE_SIZE * DIM + dims, tl.load(key + KV_HEADS * DIM + dims, dims < DIM), dims < DIM)


@triton.jit(do_not_specialize=["slots"])
def norm_and_cache_latent(
    queries: tl.tensor,
    keys: tl.tensor,
    cache: tl.tensor,
    rotation: tl.tensor,
    slots: tl.tensor,
    norm: tl.tensor,
    scales: tl.tensor | None,
    page_stride: int,
    epsilon: float,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    RANK: tl.constexpr,
    TAIL: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """One program for each token. The TAIL of its key and of each query is rotated, the queries' in place."""
    token, heads = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HEADS)[:, None]
    pairs, cosine, sine = _angles(rotation, TAIL // 2, BLOCK_HALF)
    tails, inside = queries + (token * HEADS + heads) * (PLAIN + TAIL) + PLAIN + pairs, pairs < TAIL // 2
    _rotate(tails, tails, None, cosine, sine, inside & (heads < HEADS), TAIL // 2)

    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        key, dims = keys + token * KEY_STRIDE, tl.arange(0, BLOCK_RANK)
        kept = cache + slot // PAGE_SIZE * page_stride + slot % PAGE_SIZE * (RANK + TAIL)
        wide = tl.load(key + dims, dims < RANK, 0.0).to(tl.float32)
        wide *= tl.rsqrt(tl.sum(wide * wide) / RANK + epsilon)
        latent = (wide * tl.load(norm + dims, dims < RANK, 0.0)).to(keys.dtype.element_ty)
        if scales is not None:
            latent = (latent * (1 / tl.load(scales + dims, dims < RANK, 1.0))).to(latent.dtype)
        _put(kept + dims, latent, dims < RANK)
        tail_scales = None if scales is None else scales + RANK + pairs
        _rotate(key + RANK + pairs, kept + RANK + pairs, tail_scales, cosine, sine, inside, TAIL // 2)
