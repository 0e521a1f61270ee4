"""Where a kernel set has several ways to do one thing, it asks here which to take."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import TypeVar

Candidate = TypeVar("Candidate")

ROW_BUCKETS = (4, 16, 32, 64, 128, 256, 1024, 4096)  # the last stands for any more rows too


def row_bucket(rows: int) -> int:
    return ROW_BUCKETS[min(bisect_left(ROW_BUCKETS, rows), len(ROW_BUCKETS) - 1)]


class Choices:
    """A decision's name says all that its answer depends on: the operation, its shapes and its types."""

    def __init__(self) -> None:
        self.made: dict[str, str] = {}
        self.asked: dict[str, list[str]] = {}  # each decision that has come up, with its candidates

    def pick(self, decision: str, candidates: Mapping[str, Candidate]) -> Candidate:
        """All candidates have the same precision. The first is taken until a choice has been made."""
        if decision not in self.asked:
            self.asked[decision] = list(candidates)
        return candidates[self.made.get(decision) or self.asked[decision][0]]
