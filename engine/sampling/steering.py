"""What changes a sequence's logits before they are sampled: penalties, biases, a least length, a grammar."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from common.grammar import Progress
from engine.kernels.memory import upload
from engine.scheduler.step import History


def steer(logits: Tensor, history: History) -> None:
    """Changes one row in place. Raises GrammarError."""
    if history.steering is None:
        history.steering = _Steering(history)
    history.steering.apply(logits, history.tokens, history.first)


class _Steering:
    def __init__(self, history: History) -> None:
        self._job, self._read = history.job, len(history.job.prompt)
        penalized = self._job.prompt if self._job.sampling.repetition_penalty != 1 else ()
        self._in_prompt = np.asarray(history.distinct or array("I", set(penalized)))
        self._counts = Counter[int]()  # of the output
        self._grammar = history.grammar and Progress(history.grammar)

    def apply(self, logits: Tensor, tokens: list[int], first: int) -> None:
        fresh, self._read = tokens[self._read - first :], first + len(tokens)
        self._counts.update(fresh)
        self._penalize(logits)
        allowed = self._allowed(fresh, len(logits))
        if self._read - len(self._job.prompt) < self._job.sampling.min_tokens:
            going_on = np.ones(len(logits), bool) if allowed is None else allowed.copy()
            going_on[[token for token in self._job.stop_tokens if 0 <= token < len(logits)]] = False
            allowed = going_on if going_on.any() else allowed  # a grammar that is complete must end
        if allowed is not None:
            logits.masked_fill_(upload(torch.from_numpy(~allowed), logits.device), -math.inf)

    def _penalize(self, logits: Tensor) -> None:
        sampling = self._job.sampling

        def at(tokens: dict[int, float] | Counter[int]) -> Tensor:
            return upload(torch.from_numpy(np.fromiter(tokens, np.int64, len(tokens))), logits.device)

        def amounts(values: Iterable[float]) -> Tensor:
            return upload(torch.from_numpy(np.fromiter(values, np.float32)), logits.device)

        if (penalty := sampling.repetition_penalty) != 1:
            in_prompt = upload(torch.from_numpy(self._in_prompt.astype(np.int64)), logits.device)
            # A token that is in both gets the same value twice.
            values = logits[seen := torch.cat([in_prompt, at(self._counts)])]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if self._counts and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = amounts(self._counts.values())
            logits[at(self._counts)] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        if bias := sampling.logit_bias:
            logits[at(bias)] += amounts(bias.values())

    def _allowed(self, fresh: list[int], vocabulary: int) -> np.ndarray | None:
        if self._grammar is None:
            return None
        bits = np.frombuffer(self._grammar.mask_after(fresh), np.uint8)
        # A model may have more rows than its tokenizer has tokens. Those come out as zeros.
        return np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)
