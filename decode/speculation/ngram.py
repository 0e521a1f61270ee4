"""Drafts by continuing the longest match of a stream's last tokens, in its own prompt and answer."""

import random
from itertools import accumulate
from operator import mul
from weakref import WeakKeyDictionary

import numpy as np

from decode.speculation.drafter import Calibration, Drafter, Guess
from engine.scheduler.prompt import Prompt
from engine.scheduler.sequence import Sequence

ORDERS = (2, 3, 6, 16)  # the lengths of the runs of tokens that are indexed
LONGEST = ORDERS[-1]
# A run's key is the sum of its tokens times these, last token first. It fits in 63 bits.
WEIGHTS = random.Random(0).sample(range(1 << 26, 1 << 27), LONGEST)
SLOTS_PER_TOKEN = 4 * len(ORDERS)
MOST_SLOTS = 1 << 18  # which take 1 MiB. In a fuller index the longer and later runs win
# By a match's length, the odds that it goes on, before a stream has shown its own.
ODDS = [length**1.5 / 10 for length in range(33)]
FADING = 0.98  # with each outcome
# If drafts must be likelier than this, only a long match pays, and that can be found a few tokens late.
CHOOSY, CHOOSY_STRIDE = 0.5, 4


def _keys(last: list[int]) -> list[int]:
    """Of the runs that end these tokens, shortest first."""
    sums = list(accumulate(map(mul, reversed(last), WEIGHTS)))
    return [sums[order - 1] for order in ORDERS if order <= len(sums)]


class _Index:
    """Where each run last ended in a list of tokens that only grows. A run may lose its slot to another."""

    def __init__(self, tokens: list[int], count: int) -> None:
        self._tokens, self._count = tokens, count
        self._rebuild(count)

    def end_of(self, key: int) -> int:
        """Or 0. It may be another run's."""
        return self._ends[key % len(self._ends)]

    def cover(self, count: int) -> None:
        """The first `count` tokens. It is rebuilt only once it has grown by a share."""
        ends, size = self._ends, len(self._ends)
        if min(count * SLOTS_PER_TOKEN, MOST_SLOTS) > 2 * size or count - self._count > LONGEST + count // 16:
            return self._rebuild(count)
        for end in range(self._count + 1, count + 1):
            for key in _keys(self._tokens[max(0, end - LONGEST) : end]):
                ends[key % size] = end
        self._count = count

    def _rebuild(self, count: int) -> None:
        ends = np.zeros(min(SLOTS_PER_TOKEN * (count + 128), MOST_SLOTS) + 1, np.int32)
        tokens, keys = np.array(self._tokens[:count], np.int64), np.zeros(count, np.int64)
        for back, weight in enumerate(WEIGHTS[:count]):
            keys[back:] += tokens[: count - back] * weight
            if back + 1 in ORDERS:
                ends[keys[back:] % len(ends)] = np.arange(back + 1, count + 1)
        self._ends, self._count = ends.data, count


class _Match:
    """One stream's. It is followed while it holds, and another is looked for only then."""

    def __init__(self, sequence: Sequence, in_prompt: _Index) -> None:
        self.end = self.length = 0  # of the earlier tokens that equal the stream's last
        self.calibration = Calibration()
        self._read = len(sequence.output)
        self._in_prompt, self._in_answer = in_prompt, _Index(sequence.output, 0)

    def catch_up(self, sequence: Sequence, stride: int) -> None:
        fresh, self._read = sequence.output[self._read :], len(sequence.output)
        # Each token shows whether the match held, whether or not it was drafted.
        foreseen = sequence.tokens(self.end, self.end + len(fresh)) if self.length else []
        for token, expected in zip(fresh, foreseen, strict=False):
            self.calibration.fade(FADING)
            self.calibration.observe(ODDS[self.length], token == expected, token != expected)
            if token != expected:
                self.length = 0
                break
            self.end, self.length = self.end + 1, min(self.length + 1, len(ODDS) - 1)
        if not (self.length or self._read % stride):
            self._find(sequence)

    def _find(self, sequence: Sequence) -> None:
        self._in_answer.cover(len(sequence.output) - 1)
        last = sequence.tokens(max(0, sequence.length - LONGEST), sequence.length)
        indexes = (self._in_answer, len(sequence.prompt.tokens)), (self._in_prompt, 0)
        for key in _keys(last):
            for index, offset in indexes:
                if end := index.end_of(key):
                    end += offset
                    length = _common_end(sequence.tokens(max(0, end - LONGEST), end), last)
                    if length > max(self.length, ORDERS[0] - 1):
                        self.end, self.length = end, length


def _common_end(ours: list[int], theirs: list[int]) -> int:
    count = 0
    for one, other in zip(reversed(ours), reversed(theirs), strict=False):
        if one != other:
            break
        count += 1
    return count


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._prompts = WeakKeyDictionary[Prompt, _Index]()  # a request's choices share one

    def guess(self, sequence: Sequence, most: int, least_chance: float) -> Guess:
        match = sequence.guessing = sequence.guessing or _Match(sequence, self._index_of(sequence.prompt))
        match.catch_up(sequence, CHOOSY_STRIDE if least_chance > CHOOSY else 1)
        if not match.length:
            return Guess([], [])
        factor, chance, chances = match.calibration.factor(), 1.0, []
        for length in range(match.length, match.length + most):
            odds = factor * ODDS[min(length, len(ODDS) - 1)]
            if (chance := chance * odds / (1 + odds)) < least_chance:
                break
            chances.append(chance)
        # A match that runs into the stream's own end goes round again.
        tokens = sequence.tokens(match.end, match.end + len(chances))
        return Guess((tokens * len(chances))[: len(chances)], chances)

    def _index_of(self, prompt: Prompt) -> _Index:
        if prompt not in self._prompts:
            self._prompts[prompt] = _Index(prompt.tokens, len(prompt.tokens))
        return self._prompts[prompt]
