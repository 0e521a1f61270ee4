"""A step's spans as flat tensors, which is how kernels see them."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple, Self

from torch import Tensor

NO_SLOT = -1


class Outline(NamedTuple):
    """All that a launch may depend on, if a graph is to replay it for other sequences."""

    rows: int
    sequences: int
    singles: int  # at most so many sequences have one token
    chunks: int  # and at most so many have more

    @classmethod
    def of(cls, counts: list[int]) -> Self:
        singles = counts.count(1)
        return cls(sum(counts), len(counts), singles, len(counts) - singles)


@dataclass(slots=True)
class Batch:
    """All tensors are int32 views of one packed tensor, so that one copy takes them to a device.

    A graph's batch ends with padding: sequences of length 0, whose tokens have no slot and get zeros.
    """

    # For each token:
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # page * page size + offset, where its KV goes
    # For each sequence:
    starts: Tensor  # its first token's row, with one more entry for the end
    lengths: Tensor  # its context, these tokens included
    table_starts: Tensor  # where its pages begin in `table`
    table: Tensor  # each sequence's pages in turn, as far as its length reaches
    outline: Outline
    sizes: list[tuple[int, int]] | None  # each sequence's tokens and length; not known in a graph

    @classmethod
    def viewing(cls, packed: Tensor, outline: Outline, sizes: list[tuple[int, int]] | None = None) -> Self:
        """Over what the runner has packed, or will pack."""
        rows, sequences = outline.rows, outline.sequences
        parts = [rows, rows, rows, sequences + 1, sequences, sequences]
        tokens, positions, slots, starts, lengths, table_starts, table = packed.split(
            [*parts, len(packed) - sum(parts)]
        )
        return cls(tokens, positions, slots, starts, lengths, table_starts, table, outline, sizes)

    def halves(self) -> tuple[Self, Self]:
        """The leading one-token sequences, and the others. Rows and the table keep their numbering."""
        assert self.sizes is not None
        count = len(list(takewhile(lambda size: size[0] == 1, self.sizes)))
        return self._part(self.sizes, 0, count), self._part(self.sizes, count, len(self.sizes))

    def _part(self, sizes: list[tuple[int, int]], first: int, end: int) -> Self:
        return replace(
            self,
            starts=self.starts[first : end + 1],
            lengths=self.lengths[first:end],
            table_starts=self.table_starts[first:end],
            outline=Outline.of([count for count, _ in sizes[first:end]]),
            sizes=sizes[first:end],
        )

    def pages(self, page_size: int) -> list[int]:
        """How many each sequence has in the table."""
        assert self.sizes is not None
        return [-(-length // page_size) for _, length in self.sizes]
