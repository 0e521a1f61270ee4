import random
from array import array
from typing import NamedTuple

import pytest
import torch

from engine.kernels.matrix import FP8
from engine.kernels.triton import kernel_set
from engine.models.layers.rope import rotation
from engine.runner.batches import batch_of
from engine.scheduler.step import Kind, Span
from tests.engine.kernels.subjects import (
    INTERPRETED_16,
    INTERPRETED_32,
    NATIVE,
    ORACLE,
    TOLERANCE,
    only_on,
)


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    page_size: int
    window: int = 0
    tail: int = 0  # the rotated end of a latent
    fp8: bool = False


def scene(subject, shape, sequences, first_page=0):
    """A batch of (cached, new) sequences on shuffled pages. Slots that hold no token are NaN."""
    heads, kv_heads, dim, page_size, *_ = shape
    planes, counts = 1 if shape.tail else 2, [-(-(cached + new) // page_size) for cached, new in sequences]
    free = random.Random(0).sample(range(sum(counts) + 2), sum(counts))
    pool = subject.randn(sum(counts) + 2, kv_heads, 2, planes, page_size, dim).fill_(float("nan"))
    spans = []
    for (cached, new), count in zip(sequences, counts, strict=True):
        pages, free = free[:count], free[count:]
        for index, start in enumerate(range(0, cached, page_size)):
            used = min(page_size, cached - start)
            pool[pages[index], :, :, :, :used] = subject.randn(kv_heads, 2, planes, used, dim)
        spans.append(Span(Kind.CHUNK, [0] * new, cached, array("i", [first_page + page for page in pages])))
    batch = batch_of(spans, page_size, subject.device)
    angles = rotation(batch.positions, torch.rand((shape.tail or dim) // 2).to(subject.device))
    if shape.fp8:  # factors of 0 and 1 are exact, so no key rounds the other way
        pool, angles = pool.to(FP8), angles.round()
    return subject.randn(len(batch.tokens), (heads + planes * kv_heads) * dim), angles, pool, batch


SHAPES = {
    "smollm": Shape(9, 3, 64, 16),
    "llama": Shape(4, 1, 128, 32),
    "ragged": Shape(2, 2, 10, 5),
    "wide-group": Shape(20, 1, 80, 1),
    "window": Shape(2, 1, 32, 16, window=37),
    "fp8": Shape(2, 2, 42, 16, window=150, fp8=True),
    "latent": Shape(2, 1, 50, 5, tail=10),
}
STEPS = {
    "decode": [(0, 1), (15, 1), (16, 1), (200, 1)],
    "prefill": [(0, 150), (0, 2)],
    "mixed": [(70, 1), (63, 66), (5, 1), (128, 3)],
}


def check_attention(subject, shape, step):
    qkv, angles, pool, batch = scene(subject, shape, step)
    expected_pool, rest = pool.clone(), (1, batch, 0.9 * shape.dim**-0.5, shape.window)
    expected = ORACLE.attention(qkv.clone(), angles, expected_pool, *rest)
    assert not expected.isnan().any()
    subject.check(subject.kernels.attention(qkv, angles, pool, *rest), expected)
    subject.check(pool, expected_pool)


@only_on(*NATIVE)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("step", STEPS)
def test_attention(subject, shape, step):
    check_attention(subject, SHAPES[shape], STEPS[step])


@only_on(INTERPRETED_32)
@pytest.mark.parametrize("shape", SHAPES)
def test_interpreted_attention_in_small_blocks(subject, shape):
    """In float32 a block has 32 rows and 16 keys, so a few tokens cross both edges."""
    heads, kv_heads, *_, window, _, _ = SHAPES[shape]
    chunk = min(17, 32 // (heads // kv_heads) + 1)
    step = [(0, 1), (window + 32, 1), (window + 15, chunk), (5, 1), (0, 2)]
    check_attention(subject, SHAPES[shape], step)


@only_on(INTERPRETED_16)
@pytest.mark.parametrize(
    ("shape", "step"),
    [
        (SHAPES["llama"], [(70, 1), (63, 33)]),
        (Shape(2, 1, 32, 16, window=37), [(0, 66)]),
        (SHAPES["fp8"], [(220, 1), (220, 3)]),
        (SHAPES["latent"], [(70, 1), (63, 3)]),
    ],
    ids=["llama", "window", "fp8", "latent"],
)
def test_interpreted_attention_in_large_blocks(subject, shape, step):
    check_attention(subject, shape, step)


@only_on(*NATIVE, INTERPRETED_16)
@pytest.mark.parametrize("fp8", [False, True])
def test_latent_attention_at_deepseeks_width(subject, fp8):
    check_attention(subject, Shape(40, 1, 576, 16, tail=64, fp8=fp8), [(33, 1), (15, 2)])


def test_an_fp8_cache_rounds_to_the_nearest_and_saturates(subject):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    sizes = torch.cat(
        [exact, ties, ties * 1.01, ties * 0.99, torch.tensor([449, 464, 480, 1e3, 6e4, 1e-4, 0])]
    )
    values = torch.cat([sizes, -sizes]).view(-1, 128).to(subject.device, subject.dtype)
    qkv, angles, pool, batch = scene(subject, Shape(1, 1, 128, 16, fp8=True), [(0, 1)] * len(values))
    qkv[:, 256:] = values
    # With one key, the result is its value as the cache has it.
    ours = subject.kernels.attention(qkv, angles, pool, 0, batch, 0.1, 0)
    assert torch.equal(ours.float(), values.clamp(-448, 448).to(FP8).float())


@only_on(*NATIVE, INTERPRETED_16)
def test_attention_over_a_long_context_with_sharp_scores(subject, monkeypatch):
    monkeypatch.setattr(kernel_set, "BUSY_PROGRAMS", kernel_set.MAX_PARTITIONS)  # for the most partitions
    qkv, angles, pool, batch = scene(subject, Shape(2, 1, 64, 16), [(4200, 1)])
    expected = ORACLE.attention(qkv.clone(), angles, pool.clone(), 0, batch, 0.5, 0)
    ours = subject.kernels.attention(qkv, angles, pool, 0, batch, 0.5, 0)
    subject.check(ours, expected, 4 * TOLERANCE[subject.dtype])


@only_on(*NATIVE, INTERPRETED_16)
def test_attention_reaches_pages_past_32_bits(subject):
    shape, step = Shape(2, 1, 64, 16), [(20, 1), (13, 5)]
    qkv, angles, small, batch = scene(subject, shape, step)
    expected = ORACLE.attention(qkv.clone(), angles, small.clone(), 1, batch, 0.1, 0)
    far = 2**31 // small[0].numel() + 1
    pool = small.new_empty(far + len(small), *small.shape[1:])  # on a CPU, costs nothing until touched
    pool[far:] = small
    batch = scene(subject, shape, step, first_page=far)[3]
    subject.check(subject.kernels.attention(qkv, angles, pool, 1, batch, 0.1, 0), expected)
