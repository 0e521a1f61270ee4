"""The CPU's counterpart of graphs.py: a pass of streams is recorded once for each size, and then replayed."""

from collections.abc import Callable

import torch

from engine.kernels.batch import Batch, Outline
from engine.kernels.cpu import CpuKernels
from engine.runner.batches import pack, packed_size
from engine.runner.group_batches import join, split
from engine.runner.networks import Network, States
from engine.scheduler.step import MOST_STREAM_TOKENS, STREAM, VERIFY, Span

MOST_ROWS = 64  # a larger step spends under a hundredth of its time in Python


class Tapes:
    def __init__(self, network: Network, kernels: CpuKernels, max_tokens: int) -> None:
        self._network, self._kernels, self._page_size = network, kernels, network.pool.shape[4]
        pages = MOST_ROWS * -(-max_tokens // self._page_size)
        size = packed_size(Outline.of([1] * MOST_ROWS), pages)
        self._inputs = torch.empty(network.group_count, size, dtype=torch.int32)
        self._words, self._fed = list(self._inputs.numpy()), network.room(MOST_ROWS, network.takes)
        self._batches: dict[int, Batch] = {}
        self._recorded: dict[int, tuple[Callable[[], object], States]] = {}

    def load(self, spans: list[Span]) -> Batch | None:
        if (rows := sum(len(each.tokens) for each in spans)) > MOST_ROWS or not all(map(_is_stream, spans)):
            return None
        # With as many sequences as rows, some of them empty, one tape serves however the rows are dealt.
        grouping, padding = self._network.grouping, [0] * (rows - len(spans))
        for words, group in zip(self._words, split(spans, grouping, self._page_size), strict=True):
            packed = pack(group, self._page_size, padding)
            words[: len(packed)] = packed
        if rows not in self._batches:
            outline = Outline.of([1] * rows)
            self._batches[rows] = join([Batch.viewing(each, outline) for each in self._inputs], grouping)
        return self._batches[rows]

    def run(self, batch: Batch, fed: States) -> States:
        rows = batch.outline.rows
        fed = tuple(ours[:rows].copy_(given) for ours, given in zip(self._fed, fed, strict=True))
        if rows in self._recorded:
            self._recorded[rows][0]()
        else:
            self._recorded[rows] = self._kernels.record(lambda: self._network.forward(batch, None, fed))
        return self._recorded[rows][1]


def _is_stream(span: Span) -> bool:
    count = len(span.tokens)
    return count == 1 or span.kind is VERIFY or (span.kind is STREAM and count <= MOST_STREAM_TOKENS)
