"""Each cache group's own batch: the same tokens, over that group's pages."""

import math
from dataclasses import replace

from engine.cache.grouping import Grouping
from engine.kernels.batch import Batch
from engine.scheduler.step import Span

KEY_BLOCK = 128  # kernels count their blocks from a table's start, and other blocks would round otherwise


def split(spans: list[Span], grouping: Grouping | None, page_size: int) -> list[list[Span]]:
    """For a later group, each sequence seems to begin shortly before its window."""
    if not (grouping and (groups := grouping.groups).windows):
        return [spans]
    edges = [math.lcm(KEY_BLOCK, page_size, (groups.chunked and each) or 1) for each in groups.windows]
    seen: list[list[Span]] = [[] for _ in edges]
    for span in spans:
        firsts, end = groups.first_pages(span.start, page_size), -(-span.end // page_size)
        for ours, table, first, edge in zip(seen, span.windows, firsts, edges, strict=True):
            skipped = first * page_size // edge * edge
            # Kernels read keys that they then mask. The first group's pages stand in, since they are finite.
            pages = span.pages[skipped // page_size : first] + table[first:end]
            ours.append(Span(span.kind, span.tokens, span.start - skipped, pages))
    return [spans, *seen]


def join(batches: list[Batch], grouping: Grouping | None) -> Batch:
    """The first, which then knows where each layer finds its KV."""
    if grouping and grouping.groups.windows:
        groups = zip(batches, grouping.layers, strict=True)
        # A copy, or the first would refer to itself and wait for the garbage collector with its tensors.
        batch = replace(batches[0])
        batch.layers = {layer: (at, each) for each, layers in groups for at, layer in enumerate(layers)}
        return batch
    return batches[0]
