"""A step's spans as flat tensors, which is how kernels see them."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from torch import Tensor

NO_SLOT = -1


@dataclass(slots=True)
class Batch:
    """All tensors are int32 views of one packed tensor, so that one copy takes them to a device."""

    # For each token:
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # page * page size + offset, where its KV goes
    # For each sequence:
    starts: Tensor  # its first token's row, with one more entry for the end
    lengths: Tensor  # its context, these tokens included
    table_starts: Tensor  # where its pages begin in `table`
    table: Tensor
    singles: int  # how many of the leading sequences have one token each
    longest: int  # the most tokens that any sequence has

    @classmethod
    def viewing(cls, packed: Tensor, counts: list[int]) -> Self:
        """Over what the runner has packed, or will pack, for sequences of `counts` tokens."""
        rows, sequences = sum(counts), len(counts)
        sizes = [rows, rows, rows, sequences + 1, sequences, sequences]
        tokens, positions, slots, starts, lengths, table_starts, table = packed.split(
            [*sizes, len(packed) - sum(sizes)]
        )
        singles = sum(takewhile(lambda count: count == 1, counts))
        return cls(tokens, positions, slots, starts, lengths, table_starts, table, singles, max(counts))
