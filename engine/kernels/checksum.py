"""What a page's checksum is. cpu/csrc/checksum.c and triton/checksum.py give the same numbers.

A layer of a head is read as little-endian words, which are numbered from 1 through all of the model's heads
and layers. Each word gives `mix(word + number * STEP)`, and these are summed modulo 2**64. `mix` is the
finalizer of SplitMix64. It is one to one, so a change within one word always changes the sum, and it is far
from linear, so changes to several words cancel only by chance.
"""

import math

import torch
from torch import Tensor

STEP, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
WORDS_AT_ONCE = 1 << 18  # bounds the temporaries


def as_words(pool: Tensor) -> Tensor:
    """The pool as [page][kv head][layer][word], in the widest signed integers that fill a layer exactly."""
    layers = pool.view(*pool.shape[:3], -1).view(torch.uint8)
    return layers.view(WORDS[math.gcd(8, layers.shape[3])])


def checksum(pool: Tensor, pages: Tensor, first_head: int) -> Tensor:
    words = as_words(pool).flatten(2)
    _, heads, each = words.shape
    numbers = torch.arange(heads * each, device=pool.device).view(heads, each) + first_head * each + 1
    keys = numbers * signed(STEP)
    groups = pages.split(max(1, WORDS_AT_ONCE // keys.numel()))
    return torch.cat([mix(words[group] + keys).sum(2) for group in groups])


def mix(x: Tensor) -> Tensor:
    """In place."""
    x = _fold(x, 30).mul_(signed(FIRST_FACTOR))
    return _fold(_fold(x, 27).mul_(signed(SECOND_FACTOR)), 31)


def _fold(x: Tensor, bits: int) -> Tensor:
    return x.bitwise_xor_((x >> bits).bitwise_and_((1 << 64 - bits) - 1))  # torch's shift keeps the sign


def signed(constant: int) -> int:
    return constant - (constant >> 63 << 64)
