"""Sampling, as ../sampling.py defines it, with no sort and as a rule one pass over the logits.

`summarize` spreads that pass over the GPU, and leaves a few numbers for each block of a row. `pick` has one
program for each draw, and reads again only the blocks that those numbers cannot rule out. No program sees
another draw, and no tile follows the batch, so a draw's result has the same bits in any company.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import draws as layout
from engine.kernels import sampling
from engine.kernels.memory import upload
from engine.kernels.triton.checksum import STEP, mixed

DRAWS_AT_ONCE = 256  # it bounds the working memory
FEWEST_BLOCKS = 256  # in a summary. Threads that summed fewer could round differently, and then part ways

BLOCK = tl.constexpr(256)  # tokens
STEERED_AT_ONCE = tl.constexpr(4096)  # tokens
EDITS_AT_ONCE = tl.constexpr(1024)
SUMMARIZED_AT_ONCE = tl.constexpr(4)  # blocks
READ_AT_ONCE = tl.constexpr(16)  # blocks

BOUND = tl.constexpr(sampling.BOUND)
FORBIDDEN = tl.constexpr(sampling.FORBIDDEN)
LEAST = tl.constexpr(sampling.LEAST)
BELOW_ONE = tl.constexpr(sampling.BELOW_ONE)
INFINITY = tl.constexpr(float("inf"))
NONE = tl.constexpr(layout.NONE)

# A record's words. The first two are the seed, and the next two the position and the choice.
WORDS = tl.constexpr(layout.RECORD.size // 4)
ROW, GIVEN, TOP, TOP_K, TEMPERATURE, TOP_P, MIN_P, PENALTY, STEERED, EDITS, EDITS_AT, MASK_AT = map(
    tl.constexpr, range(4, 16)
)
# A draw's summary has a row of each, with a number for each block. `pick` lists blocks in the last.
LARGEST, WEIGHT, SPEED, RAW_LARGEST, RAW_WEIGHT, LISTED, SUMMARY_ROWS = map(tl.constexpr, range(7))


def sample(logits: Tensor, draws: layout.Draws) -> layout.Sampled:
    count, vocabulary = len(draws.records), logits.shape[1]
    words = upload(torch.frombuffer(draws.packed(), dtype=torch.int32), logits.device)
    blocks, at_once = triton.cdiv(vocabulary, BLOCK.value), min(count, DRAWS_AT_ONCE)
    shape = {"VOCABULARY": vocabulary, "PADDED": max(FEWEST_BLOCKS, triton.next_power_of_2(blocks))}
    steered = logits.new_empty(at_once, vocabulary) if draws.tables else logits
    summaries = logits.new_empty(at_once, SUMMARY_ROWS.value, shape["PADDED"])
    out = words.new_empty(draws.result_shape)
    for first in range(0, count, at_once):
        some = min(at_once, count - first)
        if draws.tables:
            steer[some, triton.cdiv(vocabulary, STEERED_AT_ONCE.value)](
                logits, steered, words, first, count, VOCABULARY=vocabulary, num_warps=8
            )
        summarize[some, triton.cdiv(blocks, SUMMARIZED_AT_ONCE.value)](
            logits, steered, words, summaries, first, **shape, num_warps=1
        )
        # Left to itself, the assembler would spill to fit two programs on a multiprocessor.
        pick[(some,)](
            logits, steered, words, summaries, out, first, 1 + draws.top, **shape, num_warps=16, maxnreg=128
        )
    return layout.Sampled(out)


@triton.jit(do_not_specialize=["first", "count"])
def steer(
    logits: tl.tensor, steered: tl.tensor, words: tl.tensor, first: int, count: int, VOCABULARY: tl.constexpr
) -> None:
    """Writes a part of a row with its edits and mask applied. Scores need the row as it was."""
    record, tables = words + (first + tl.program_id(0)) * WORDS, words + count * WORDS
    if tl.load(record + STEERED) != 0:
        raw = logits + tl.load(record + ROW).to(tl.int64) * VOCABULARY
        ours = steered + tl.program_id(0).to(tl.int64) * VOCABULARY
        part, mask_at = tl.program_id(1), tl.load(record + MASK_AT)
        tokens = part * STEERED_AT_ONCE + tl.arange(0, STEERED_AT_ONCE)
        inside = tokens < VOCABULARY
        values = _bounded(tl.load(raw + tokens, inside))
        tl.store(ours + tokens, _masked(values, tokens, inside, tables, mask_at), inside)
        tl.debug_barrier()  # an edit's token was copied by some other thread
        edits, penalty = tl.load(record + EDITS), _float(record + PENALTY)
        keys = tables + tl.load(record + EDITS_AT)
        for start in range(0, edits, EDITS_AT_ONCE):
            at = start + tl.arange(0, EDITS_AT_ONCE)
            key = tl.load(keys + at, at < edits, -1)
            token = key >> 1
            here = (key >= 0) & (token // STEERED_AT_ONCE == part) & (token < VOCABULARY)
            value = _bounded(tl.load(raw + token, here, 0.0))
            value = tl.where((key & 1) == 0, value, tl.where(value > 0, value / penalty, value * penalty))
            value += tl.load(keys + edits + at, here, 0).to(tl.float32, bitcast=True)
            tl.store(ours + token, _masked(value, token, here, tables, mask_at), here)


@triton.jit(do_not_specialize=["first"])
def summarize(
    logits: tl.tensor,
    steered: tl.tensor,
    words: tl.tensor,
    summaries: tl.tensor,
    first: int,
    VOCABULARY: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Weights are relative to their block's largest logit. A token's speed is its weight over its wait."""
    record = words + (first + tl.program_id(0)) * WORDS
    blocks = tl.program_id(1) * SUMMARIZED_AT_ONCE + tl.arange(0, SUMMARIZED_AT_ONCE)
    summary = summaries + tl.program_id(0) * SUMMARY_ROWS * PADDED + blocks
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = tokens < VOCABULARY
    raw, row, least = _rows(logits, steered, record, VOCABULARY)
    if tl.load(record + TOP) != NONE:
        unbounded = tl.load(raw + tokens, inside, -INFINITY)
        raw_largest = tl.max(_bounded(unbounded), 1)
        tl.store(summary + RAW_LARGEST * PADDED, raw_largest)
        tl.store(summary + RAW_WEIGHT * PADDED, tl.sum(tl.exp(unbounded - raw_largest[:, None]), 1))
    values = _read(row, least, tokens, inside)
    largest = tl.maximum(tl.max(values, 1), FORBIDDEN)
    tl.store(summary + LARGEST * PADDED, largest)
    temperature = _float(record + TEMPERATURE)
    if temperature > 0:
        weights = _weights(values, largest[:, None], temperature)
        tl.store(summary + WEIGHT * PADDED, tl.sum(weights, 1))
        tl.store(summary + SPEED * PADDED, tl.max(weights / _waits(_start(record), tokens), 1))


@triton.jit(do_not_specialize=["first", "width"])
def pick(
    logits: tl.tensor,
    steered: tl.tensor,
    words: tl.tensor,
    summaries: tl.tensor,
    out: tl.tensor,
    first: int,
    width: int,
    VOCABULARY: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    record = words + (first + tl.program_id(0)) * WORDS
    result = out + (first + tl.program_id(0)) * 2 * width
    summary = summaries + tl.program_id(0) * SUMMARY_ROWS * PADDED
    raw, row, least = _rows(logits, steered, record, VOCABULARY)
    token = tl.load(record + GIVEN)
    if token == NONE:
        largest = _of_blocks(summary, LARGEST, -INFINITY, VOCABULARY, PADDED)
        if _float(record + TEMPERATURE) > 0:
            token = _sampled(row, least, record, summary, largest, VOCABULARY, PADDED)
        else:
            tokens = _first_largest(largest, tl.arange(0, PADDED)) * BLOCK + tl.arange(0, BLOCK)
            token = _first_largest(_read(row, least, tokens, tokens < VOCABULARY), tokens)
    top = tl.load(record + TOP)
    for place in range(1 + top, width):
        tl.store(result + place, 0, place > 0)
        tl.store(result + width + place, 0)
    tl.store(result, token)
    if top != NONE:
        _score(raw, token, top, summary, result, width, VOCABULARY, PADDED)


@triton.jit
def _sampled(
    row: tl.tensor,
    least: tl.tensor,
    record: tl.tensor,
    summary: tl.tensor,
    largest: tl.tensor,
    VOCABULARY: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """Top-p needs no threshold. If a winner is outside the nucleus, the likelier tokens race again.

    They keep their waits, so the first winner that is inside is the winner of the nucleus. That takes
    1 - ln(top_p) races on average.
    """
    temperature, top_p, top_k = _float(record + TEMPERATURE), _float(record + TOP_P), tl.load(record + TOP_K)
    peak, start, listed = tl.max(largest), _start(record), summary + LISTED * PADDED
    scales = _weights(largest, peak, temperature)
    total = tl.sum(scales * _of_blocks(summary, WEIGHT, 0.0, VOCABULARY, PADDED))
    speeds = scales * _of_blocks(summary, SPEED, 0.0, VOCABULARY, PADDED)
    blocks = tl.arange(0, PADDED)
    count = _list(listed, blocks == _first_largest(speeds, blocks), PADDED)
    floor = tl.full([], FORBIDDEN, tl.float32)  # the least logit that may be sampled
    token = _race(row, least, listed, count, floor, peak, temperature, start, VOCABULARY)
    if top_k > 0:
        floor, count = _top_k_floor(row, least, listed, largest, top_k, VOCABULARY, PADDED)
        if top_p < 1:
            total = _weight_from(row, least, listed, count, floor, peak, temperature, VOCABULARY)
    if _float(record + MIN_P) > 0:
        floor = tl.maximum(floor, tl.minimum(peak, peak + temperature * tl.log(_float(record + MIN_P))))
    value = _read(row, least, token, True)
    while (value < floor) | ((value < peak) & (top_p < 1)):
        judged = value >= floor
        if judged:
            floor = _unranked(_rank(value) + 1)
        count = _list(listed, largest >= floor, PADDED)
        inside = False
        if judged:
            ahead = _weight_from(row, least, listed, count, floor, peak, temperature, VOCABULARY)
            inside = ahead < top_p * total
        if inside:
            value = peak  # which ends the loop
        else:
            token = _race(row, least, listed, count, floor, peak, temperature, start, VOCABULARY)
            value = _read(row, least, token, True)
    return token


@triton.jit
def _top_k_floor(
    row: tl.tensor,
    least: tl.tensor,
    listed: tl.tensor,
    largest: tl.tensor,
    top_k: tl.tensor,
    VOCABULARY: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Bisects twice: for the k blocks with the largest logits, which it lists, and then within those."""
    low, beyond = _rank(tl.full([], FORBIDDEN, tl.float32)), _rank(tl.max(largest)) + 1
    high = beyond
    while low + 1 < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        low, high = _narrowed(low, middle, high, tl.sum((largest >= _unranked(middle)).to(tl.int32)), top_k)
    count, high = _list(listed, largest >= _unranked(low), PADDED), beyond
    while low + 1 < high:
        middle, found = (low >> 1) + (high >> 1) + (low & high & 1), 0
        for at in range(0, count, READ_AT_ONCE):
            values, _ = _read_listed(row, least, listed, at, count, VOCABULARY)
            found += tl.sum((values >= _unranked(middle)).to(tl.int32))
        low, high = _narrowed(low, middle, high, found, top_k)
    return _unranked(low), count


@triton.jit
def _narrowed(
    low: tl.tensor, middle: tl.tensor, high: tl.tensor, found: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Any floor that just the wanted number reach is as good as the least of those."""
    return tl.where(found >= wanted, middle, low), tl.where(found > wanted, high, middle)


@triton.jit
def _race(
    row: tl.tensor,
    least: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    start: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    winner, fastest = 0, -1.0
    for at in range(0, count, READ_AT_ONCE):
        values, tokens = _read_listed(row, least, listed, at, count, VOCABULARY)
        speeds = tl.where(values >= floor, _weights(values, peak, temperature) / _waits(start, tokens), -1.0)
        best = tl.max(speeds)
        if best > fastest:
            winner, fastest = tl.min(tl.where(speeds == best, tokens, VOCABULARY)), best
    return winner


@triton.jit
def _weight_from(
    row: tl.tensor,
    least: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([READ_AT_ONCE, BLOCK], tl.float32)
    for at in range(0, count, READ_AT_ONCE):
        values, _ = _read_listed(row, least, listed, at, count, VOCABULARY)
        total += tl.where(values >= floor, _weights(values, peak, temperature), 0.0)
    return tl.sum(total)


@triton.jit
def _score(
    raw: tl.tensor,
    token: tl.tensor,
    top: tl.tensor,
    summary: tl.tensor,
    result: tl.tensor,
    width: tl.tensor,
    VOCABULARY: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Each alternative is the first of some block's tokens that are left."""
    largest, blocks = _of_blocks(summary, RAW_LARGEST, -INFINITY, VOCABULARY, PADDED), tl.arange(0, PADDED)
    peak = tl.max(largest)
    total = tl.sum(tl.exp(largest - peak) * _of_blocks(summary, RAW_WEIGHT, 0.0, VOCABULARY, PADDED))
    log_total = tl.where(total > 0, tl.log(total), INFINITY)  # a NaN or an infinity leaves nothing to go by
    tl.store(result + width, _reported(_bounded(tl.load(raw + token)) - peak - log_total))
    last_value, last = tl.full([], INFINITY, tl.float32), 0
    for place in range(1, 1 + top):
        value = tl.max(largest)
        block = tl.min(tl.where(largest == value, blocks, PADDED))
        tokens = block * BLOCK + tl.arange(0, BLOCK)
        values = _read(raw, -BOUND, tokens, tokens < VOCABULARY)
        taken = tl.where(value == last_value, last, -1)
        last = tl.min(tl.where((values == value) & (tokens > taken), tokens, VOCABULARY))
        left = tl.where((values < value) | ((values == value) & (tokens > last)), values, -INFINITY)
        largest, last_value = tl.where(blocks == block, tl.max(left), largest), value
        tl.store(result + place, last)
        tl.store(result + width + place, _reported(value - peak - log_total))


@triton.jit
def _reported(logprob: tl.tensor) -> tl.tensor:
    return tl.where(logprob > LEAST, logprob, LEAST).to(tl.int32, bitcast=True)


@triton.jit
def _start(record: tl.tensor) -> tl.tensor:
    pairs = record.to(tl.pointer_type(tl.uint64))
    return mixed(mixed(tl.load(pairs) + STEP) + tl.load(pairs + 1) * STEP)


@triton.jit
def _waits(start: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = (mixed(start + (tokens + 1).to(tl.uint64) * STEP) >> 33).to(tl.int32)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2**-31, BELOW_ONE)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))  # Triton has no log1p of its own
    return tl.where(u < 1 / 16, series, -tl.log(1 - u))


@triton.jit
def _weights(values: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp((values - peak) * (1 / temperature))


@triton.jit
def _rows(
    logits: tl.tensor, steered: tl.tensor, record: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The model's row, the row to sample from, and the least that a logit of that may be."""
    raw, is_steered = logits + tl.load(record + ROW).to(tl.int64) * VOCABULARY, tl.load(record + STEERED) != 0
    row = tl.where(is_steered, steered + tl.program_id(0).to(tl.int64) * VOCABULARY, raw)
    return raw, row, tl.where(is_steered, FORBIDDEN, -BOUND)


@triton.jit
def _read(row: tl.tensor, least: tl.tensor, tokens: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(row + tokens, inside, 0.0)
    return tl.where(inside, tl.where(values > least, tl.minimum(values, -least), least), -INFINITY)


@triton.jit
def _bounded(values: tl.tensor) -> tl.tensor:
    return tl.where(values > -BOUND, tl.minimum(values, BOUND), -BOUND)


@triton.jit
def _masked(
    values: tl.tensor, tokens: tl.tensor, inside: tl.tensor, tables: tl.tensor, mask_at: tl.tensor
) -> tl.tensor:
    if mask_at != NONE:
        word = tl.load(tables + mask_at + (tokens >> 5), inside, 0)
        values = tl.where((word >> (tokens & 31)) & 1 != 0, values, FORBIDDEN)
    return values


@triton.jit
def _of_blocks(
    summary: tl.tensor,
    WHICH: tl.constexpr,
    PAST: tl.constexpr,
    VOCABULARY: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    blocks = tl.arange(0, PADDED)
    return tl.load(summary + WHICH * PADDED + blocks, blocks * BLOCK < VOCABULARY, PAST)


@triton.jit
def _list(listed: tl.tensor, wanted: tl.tensor, PADDED: tl.constexpr) -> tl.tensor:
    """Stores the numbers of the wanted blocks side by side, and returns how many there are."""
    ones = wanted.to(tl.int32)
    tl.debug_barrier()  # other threads may still be reading the last list
    tl.store(listed + tl.cumsum(ones, 0) - 1, tl.arange(0, PADDED).to(tl.float32), wanted)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def _read_listed(
    row: tl.tensor, least: tl.tensor, listed: tl.tensor, at: int, count: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    places = at + tl.arange(0, READ_AT_ONCE)[:, None]
    blocks = tl.load(listed + places, places < count, 0.0).to(tl.int32)
    tokens = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    return _read(row, least, tokens, (places < count) & (tokens < VOCABULARY)), tokens


@triton.jit
def _first_largest(values: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values), numbers, 2**31 - 1))


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _rank(value: tl.tensor) -> tl.tensor:
    """Numbers the floats in their order, with 0 for both zeros."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _unranked(rank: tl.tensor) -> tl.tensor:
    size = tl.abs(rank).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)
