"""From a step's spans to a batch."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from engine.kernels.batch import NO_SLOT, Batch, Outline
from engine.kernels.memory import upload
from engine.scheduler.step import Span


def batch_of(spans: list[Span], page_size: int, device: torch.device) -> Batch:
    counts = [len(span.tokens) for span in spans]
    sizes = [(len(span.tokens), span.end - len(span.gaps) * page_size) for span in spans]
    return Batch.viewing(upload(as_tensor(pack(spans, page_size)), device), Outline.of(counts), sizes)


def pack(spans: list[Span], page_size: int, padding: Sequence[int] = ()) -> "array[int]":
    """`padding` adds sequences of so many tokens that read and write no KV, to fill a CUDA graph."""
    tokens, positions, slots, lengths, table_starts, table = (array("i") for _ in range(6))
    for span in spans:
        pages, ours = span.pages, range(span.start, span.end)
        tokens.extend(span.tokens)
        positions.extend(ours)
        slots.extend(pages[at // page_size] * page_size + at % page_size for at in ours)
        lengths.append(ours.stop - len(span.gaps) * page_size)
        table_starts.append(len(table))
        first = 0
        for gap in span.gaps:
            table.extend(pages[first:gap])
            first = gap + 1
        table.extend(pages[first : -(-ours.stop // page_size)])
    starts = array("i", accumulate([*(len(span.tokens) for span in spans), *padding], initial=0))
    rows, sequences = array("i", [0]) * sum(padding), array("i", [0]) * len(padding)
    packed = tokens + rows + positions + rows + slots + array("i", [NO_SLOT]) * len(rows)
    return packed + starts + lengths + sequences + table_starts + sequences + table


def as_tensor(packed: "array[int]") -> Tensor:
    return torch.frombuffer(packed, dtype=torch.int32)


def packed_size(outline: Outline, pages: int) -> int:
    """The length of `pack`'s result for sequences that have `pages` between them."""
    return 3 * outline.rows + 3 * outline.sequences + 1 + pages
