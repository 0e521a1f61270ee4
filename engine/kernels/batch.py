"""A step's spans as flat tensors, which is how kernels see them."""

from array import array
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Self

import torch
from torch import Tensor

from engine.kernels.memory import upload
from engine.scheduler.step import Span

NO_SLOT = -1


@dataclass(slots=True)
class Batch:
    """All tensors are int32 views of `packed`, so that one copy takes them to a device."""

    packed: Tensor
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
    def of(cls, spans: list[Span], page_size: int, device: torch.device) -> Self:
        counts = [len(span.tokens) for span in spans]
        return cls.viewing(upload(pack(spans, page_size), device), counts)

    @classmethod
    def viewing(cls, packed: Tensor, counts: list[int]) -> Self:
        """Over what `pack` gave, or will give, for sequences of `counts` tokens."""
        rows, sequences = sum(counts), len(counts)
        sizes = [rows, rows, rows, sequences + 1, sequences, sequences]
        tokens, positions, slots, starts, lengths, table_starts, table = packed.split(
            [*sizes, len(packed) - sum(sizes)]
        )
        singles = sum(takewhile(lambda count: count == 1, counts))
        return cls(
            packed, tokens, positions, slots, starts, lengths, table_starts, table, singles, max(counts)
        )


def pack(spans: list[Span], page_size: int, padding: int = 0) -> Tensor:
    """`padding` adds one-token sequences that read and write no KV, to fill a CUDA graph."""
    tokens, positions, slots, table = (array("i") for _ in range(4))
    table_starts = []
    for span in spans:
        tokens.extend(span.tokens)
        positions.extend(range(span.start, span.end))
        slots.extend(
            span.pages[at // page_size] * page_size + at % page_size for at in range(span.start, span.end)
        )
        table_starts.append(len(table))
        table.extend(span.pages)
    zeros = array("i", [0] * padding)
    starts = accumulate([len(span.tokens) for span in spans] + [1] * padding, initial=0)
    packed = tokens + zeros + positions + zeros + slots + array("i", [NO_SLOT] * padding) + array("i", starts)
    packed += array("i", [span.end for span in spans]) + zeros + array("i", table_starts) + zeros + table
    return torch.frombuffer(packed, dtype=torch.int32)


def packed_size(sequences: int, pages: int) -> int:
    """The length of `pack`'s result for one-token sequences that have `pages` between them."""
    return 6 * sequences + 1 + pages
