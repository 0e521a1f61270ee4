"""Triton kernels for RoPE with the cache write, and for paged attention.

`cache` points at one layer's keys in page 0, head 0. Strides count items. A value has DIM items.
With a TAIL, attention is latent: a key is its value and then TAIL rotated items, and is read only once.
"""

import triton
import triton.language as tl

# Triton compiles a kernel anew for each alignment that it sees, and for integers that are 1 or a
# multiple of 16. These arguments differ from step to step, and a request must not wait for a compiler.
VARYING = ["starts", "lengths", "table_starts", "table", "first_sequence", "partitions"]


@triton.jit
def _put(target: tl.tensor, items: tl.tensor, mask: tl.tensor) -> None:
    if target.dtype.element_ty == tl.float8e4nv:
        items = tl.clamp(items.to(tl.float32), -448.0, 448.0)
    tl.store(target, items.to(target.dtype.element_ty), mask)


@triton.jit
def _rotate(
    origin: tl.tensor,
    target: tl.tensor,
    cosine: tl.tensor,
    sine: tl.tensor,
    mask: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    low = tl.load(origin, mask, 0.0).to(tl.float32)
    high = tl.load(origin + HALF, mask, 0.0).to(tl.float32)
    _put(target, (low * cosine - high * sine).to(origin.dtype.element_ty), mask)
    _put(target + HALF, (high * cosine + low * sine).to(origin.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["slots"])
def rotate_and_cache(
    qkv: tl.tensor,
    cache: tl.tensor,
    rotation: tl.tensor,
    slots: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """One program for each token and KV head. Queries are rotated in place."""
    WIDTH: tl.constexpr = DIM + TAIL
    HALF: tl.constexpr = (TAIL if TAIL else DIM) // 2
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    pairs, members = tl.arange(0, BLOCK_HALF)[None, :], tl.arange(0, BLOCK_GROUP)[:, None]
    inside, turning = pairs < HALF, WIDTH - 2 * HALF + pairs
    cosine = tl.load(rotation + token * 2 * HALF + pairs, inside, 0.0)
    sine = tl.load(rotation + token * 2 * HALF + HALF + pairs, inside, 0.0)
    row = qkv + token * (GROUP + (1 if TAIL else 2)) * KV_HEADS * WIDTH
    queries = row + (kv_head * GROUP + members) * WIDTH + turning
    _rotate(queries, queries, cosine, sine, inside & (members < GROUP), HALF)

    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:  # not a graph's padding
        key = row + (GROUP * KV_HEADS + kv_head) * WIDTH
        kept = cache + (slot // PAGE_SIZE * KV_HEADS + kv_head) * HEAD_STRIDE + slot % PAGE_SIZE * WIDTH
        _rotate(key + turning, kept + turning, cosine, sine, inside, HALF)
        dims = tl.arange(0, BLOCK_DIM)
        value = tl.load(key + (0 if TAIL else KV_HEADS * DIM) + dims, dims < DIM)
        _put(kept + (0 if TAIL else PAGE_SIZE * DIM) + dims, value, dims < DIM)


@triton.jit(do_not_specialize=VARYING)
def attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    table_starts: tl.tensor,
    table: tl.tensor,
    first_sequence: int,
    partitions: int,
    scale: float,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    PARTITIONED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
) -> None:
    """One program for each block of rows, KV head and sequence. A row is one head of one token.

    With PARTITIONED the sequence has one token, each of its context's `partitions` has a program, and
    `out` and `log_totals` get each one's result for `merge`. `scale` is for base 2.
    """
    WIDTH: tl.constexpr = DIM + TAIL
    index, kv_head, sequence = tl.program_id(0), tl.program_id(1), first_sequence + tl.program_id(2)
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    length = tl.load(lengths + sequence)
    pages = table + tl.load(table_starts + sequence)
    if PARTITIONED:
        first_row, part = index // partitions * BLOCK_ROWS, index % partitions
    else:
        first_row = (tl.num_programs(0) - 1 - index) * BLOCK_ROWS  # the longest rows start first
        if first_row >= count * GROUP:
            return
    first_key, end = 0, length - count + tl.minimum(count, tl.cdiv(first_row + BLOCK_ROWS, GROUP))
    if WINDOW:
        first_key = tl.maximum(0, length - count + first_row // GROUP + 1 - WINDOW) // BLOCK_KEYS * BLOCK_KEYS
    if PARTITIONED:
        stretch = tl.cdiv(tl.cdiv(length - first_key, partitions), BLOCK_KEYS) * BLOCK_KEYS
        first_key += part * stretch
        end = tl.minimum(length, first_key + stretch)

    rows, dims = first_row + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)[None, :]
    real = (rows < count * GROUP)[:, None]
    positions = (length - count + rows // GROUP)[:, None]
    tokens, members = (start + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    queries = qkv + ((tokens * (GROUP + (1 if TAIL else 2)) * KV_HEADS + members) * WIDTH)[:, None]
    query = tl.load(queries + dims, real & (dims < DIM), 0.0)
    if TAIL:
        tail = DIM + tl.arange(0, BLOCK_TAIL)[None, :]
        query_tail = tl.load(queries + tail, real & (tail < WIDTH), 0.0)

    peak = tl.full([BLOCK_ROWS], -1e30, tl.float32)  # finite, since a window can hide a whole block
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    result = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for block in range(first_key, end, BLOCK_KEYS):
        keys = block + tl.arange(0, BLOCK_KEYS)
        page = tl.load(pages + keys // PAGE_SIZE, keys < end, 0).to(tl.int64)
        at = cache + ((page * KV_HEADS + kv_head) * HEAD_STRIDE + keys % PAGE_SIZE * WIDTH)[:, None]
        present = (keys < end)[:, None]
        key = tl.load(at + dims, present & (dims < DIM), 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if TAIL:
            key_tail = tl.load(at + tail, present & (tail < WIDTH), 0.0).to(query.dtype)
            scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
            values = key
        else:
            values = tl.load(at + PAGE_SIZE * DIM + dims, present & (dims < DIM), 0.0).to(query.dtype)
        seen = keys[None, :] <= positions
        if WINDOW:
            seen &= keys[None, :] > positions - WINDOW
        scores = tl.where(seen, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        result = tl.dot(weights.to(values.dtype), values, result * shrink[:, None], input_precision="ieee")
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak

    total = tl.where(total > 0, total, 1.0)  # a part can be empty
    heads = tokens * KV_HEADS * GROUP + members
    if PARTITIONED:
        heads = heads * partitions + part
        tl.store(log_totals + heads, peak + tl.log2(total), rows < GROUP)
    tl.store(out + heads[:, None] * DIM + dims, result / total[:, None], real & (dims < DIM))


@triton.jit(do_not_specialize=["partitions"])
def merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    partitions: int,
    DIM: tl.constexpr,
    BLOCK_PARTITIONS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One program for each token and head: the mean of its parts, weighted by their share of attention."""
    head = tl.program_id(0).to(tl.int64)
    each, dims = tl.arange(0, BLOCK_PARTITIONS), tl.arange(0, BLOCK_DIM)
    at = head * partitions + each
    logs = tl.load(log_totals + at, each < partitions, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    values = tl.load(
        parts + at[:, None] * DIM + dims[None, :], (each < partitions)[:, None] & (dims < DIM)[None, :], 0.0
    )
    mean = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * DIM + dims, mean, dims < DIM)
