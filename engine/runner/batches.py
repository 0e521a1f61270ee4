"""From a step's spans to a batch."""

from array import array
from itertools import accumulate

import torch
from torch import Tensor

from engine.kernels.batch import NO_SLOT, Batch
from engine.kernels.memory import upload
from engine.scheduler.step import Span


def batch_of(spans: list[Span], page_size: int, device: torch.device) -> Batch:
    return Batch.viewing(upload(pack(spans, page_size), device), [len(span.tokens) for span in spans])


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
