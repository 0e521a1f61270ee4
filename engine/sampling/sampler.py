"""Logits to tokens, which stay on the device. Only scores, and top-p without top-k, wait for it."""

import hashlib
import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from common.grammar import GrammarError
from common.messages import Score
from engine.kernels.memory import upload
from engine.sampling.scoring import log_probabilities, scores
from engine.sampling.steering import steer
from engine.scheduler.step import Draw

FIRST_CANDIDATES = 256
SORTED_AT_ONCE = 32  # rows. It bounds the memory that a flat distribution or a huge top_k can take


class Chosen(NamedTuple):
    """One of each for every draw."""

    tokens: Tensor
    scores: list[Score | None]
    errors: list[str | None]

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        tokens, found, errors = zip(*parts, strict=True)
        return cls(torch.cat(tokens), [*chain(*found)], [*chain(*errors)])


def choose(logits: Tensor, draws: list[Draw]) -> Chosen:
    """From one row of float32 logits for each draw, which it may change."""
    tops = {row: draw.top_scores for row, draw in enumerate(draws) if draw.top_scores is not None}
    logprobs = log_probabilities(logits[list(tops)]) if tops else logits
    errors: list[str | None] = [None] * len(draws)
    for row, draw in enumerate(draws):
        if draw.history:
            try:
                steer(logits[row], draw.history)
            except GrammarError as error:
                errors[row] = str(error)
    tokens = sample(logits, draws)
    found = scores(logprobs, tokens[list(tops)].tolist(), list(tops.values())) if tops else []
    return Chosen(tokens, [*map(dict(zip(tops, found, strict=True)).get, range(len(draws)))], errors)


def sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    # numpy's argmax is vectorised, and torch's on a CPU is not.
    tokens = torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
    if rows := [row for row, draw in enumerate(draws) if not draw.sampling.greedy]:
        chosen, at = [draws[row] for row in rows], _beside(logits, rows, torch.int64)
        side = math.isqrt(logits.shape[1] - 1) + 1
        times = upload(torch.from_numpy(_exponentials(chosen, 2 * side)), logits.device)
        tokens[at] = _race(probabilities(logits[at], chosen), times)
    return tokens


def probabilities(logits: Tensor, draws: list[Draw]) -> Tensor:
    """After temperature, then top-k, then top-p, then min-p. Rows are not scaled back to a sum of 1."""
    vocabulary = logits.shape[1]
    temperature = _beside(logits, [draw.sampling.temperature for draw in draws], logits.dtype)
    weights = (logits / temperature[:, None]).softmax(1)
    limits = [(min(draw.sampling.top_k, vocabulary), draw.sampling.top_p) for draw in draws]
    rows = [row for row, (top_k, top_p) in enumerate(limits) if top_k or top_p < 1]
    for first in range(0, len(rows), SORTED_AT_ONCE):
        some = rows[first : first + SORTED_AT_ONCE]
        part = weights[at := _beside(logits, some, torch.int64)]
        weights[at] = part * (part >= _least_kept(part, [limits[row] for row in some]))
    if any(draw.sampling.min_p for draw in draws):
        min_p = _beside(logits, [draw.sampling.min_p for draw in draws], logits.dtype)
        weights *= weights >= (min_p * weights.amax(1))[:, None]
    return weights


def _least_kept(weights: Tensor, limits: list[tuple[int, float]]) -> Tensor:
    """Sorting a whole vocabulary is slow, so this looks at more candidates only when it must."""
    top_k, top_p = _beside(weights, limits, torch.float64).split(1, dim=1)
    width = max(FIRST_CANDIDATES, *(k for k, _ in limits))
    while True:
        width = min(width, weights.shape[1])
        best = weights.topk(width).values
        within = (torch.arange(width, device=weights.device) < top_k) | (top_k == 0)
        running = (best * within).cumsum(1, dtype=torch.float64)
        mass = torch.where(top_k > 0, running[:, -1:], 1)
        kept = within & ((running - best < top_p * mass) | (top_p == 1))
        if width == weights.shape[1] or all(k for k, _ in limits) or not (kept[:, -1:] & (top_k == 0)).any():
            return best.gather(1, (kept.sum(1, keepdim=True) - 1).clamp(min=0))
        width *= 16


def _race(weights: Tensor, times: Tensor) -> Tensor:
    """Samples by exponential race: first among blocks of the vocabulary, then within the winner.

    A rounding error in the logits almost never changes a race, as it would a walk along their running
    sum. Two rounds need noise for only twice the square root of the vocabulary.
    """
    (count, vocabulary), side = weights.shape, times.shape[1] // 2
    blocks = functional.pad(weights, (0, side * side - vocabulary)).view(count, side, side)
    block = (blocks.sum(2) / times[:, :side]).argmax(1)
    offset = (blocks[torch.arange(count, device=weights.device), block] / times[:, side:]).argmax(1)
    return block * side + offset


def _exponentials(draws: list[Draw], count: int) -> np.ndarray:
    keys = (struct.pack("<QQQ", draw.sampling.seed, draw.choice, draw.position) for draw in draws)
    noise = b"".join(hashlib.shake_128(key).digest(4 * count) for key in keys)
    uniform = (np.frombuffer(noise, "<u4").reshape(len(draws), count) + 0.5) / 2**32
    times: np.ndarray = -np.log(uniform)
    return times


def _beside(other: Tensor, values: Sequence[object], dtype: torch.dtype) -> Tensor:
    return upload(torch.tensor(values, dtype=dtype), other.device)
