"""What the scheduler and the runner hand each other: plain values, with no tensor in them."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from common.messages import Job, Sampling, Score


@dataclass(eq=False, slots=True)
class History:
    """All that penalties and a grammar depend on. So any worker can take them up at any token."""

    job: Job
    tokens: list[int]  # the sequence's own list, which does not change during a step
    first: int = 0  # the place of tokens[0] in the sequence: it may leave the prompt out
    distinct: "array[int] | None" = None  # the prompt's tokens, if its choices share such a list
    grammar: Any = None  # compiled, and at its start
    steering: Any = None  # what the sampler has made of the rest so far


class Draw(NamedTuple):
    """How to sample one token. Its randomness depends on the first three alone."""

    sampling: Sampling
    choice: int
    position: int  # in the output
    top_scores: int | None = None
    history: History | None = None  # only if it matters


class Scoring(NamedTuple):
    """Asks how likely some tokens of a prompt were."""

    row: int  # the span's token that the first of them follows
    tokens: list[int]
    top_scores: int


class Span(NamedTuple):
    """Some consecutive tokens of one sequence, whose earlier tokens already have their KV."""

    tokens: list[int]  # in a step that runs ahead, ~n stands for the nth draw of the step before
    start: int
    pages: "array[int]"
    draws: Sequence[Draw] = ()  # sample the token that follows, once for each
    scrub: bool = False  # zero the rest of the last page, which another worker will read
    copy: int | None = None  # first fill the last page from this one
    scoring: Scoring | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def finished_pages(self, page_size: int) -> "array[int]":
        """Those that nothing writes to afterwards."""
        end = self.start + len(self.tokens) + (page_size - 1 if self.scrub else 0)
        return self.pages[self.start // page_size : end // page_size]


class Sample(NamedTuple):
    token: int
    score: Score | None = None
    error: str | None = None  # its grammar has failed, and the token means nothing


class Outcome(NamedTuple):
    samples: list[Sample]  # one for each draw
    scores: Sequence[list[Score]] = ()  # one list for each scoring
    checksums: Mapping[int, int] = MappingProxyType({})  # of the pages that it finished
