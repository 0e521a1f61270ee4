"""The CPU's counterpart of graphs.py: a step of streams is recorded once for each size, and then replayed."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.kernels.batch import Batch, Outline
from engine.kernels.cpu import CpuKernels
from engine.models.decoder import Decoder
from engine.runner.batches import pack, packed_size
from engine.scheduler.step import Span

MOST_ROWS = 64  # a larger step spends under a hundredth of its time in Python


class Tapes:
    def __init__(self, model: Decoder, kernels: CpuKernels, pool: Tensor, max_tokens: int) -> None:
        self._model, self._kernels, self._pool, self._page_size = model, kernels, pool, pool.shape[4]
        pages = MOST_ROWS * -(-max_tokens // self._page_size)
        self._inputs = torch.empty(packed_size(Outline.of([1] * MOST_ROWS), pages), dtype=torch.int32)
        self._words = self._inputs.numpy()
        self._batches: dict[int, Batch] = {}
        self._recorded: dict[int, tuple[Callable[[], object], Tensor]] = {}

    def load(self, spans: list[Span]) -> Batch | None:
        """Nothing, unless each span draws from one token, and so has none of its prompt left to score."""
        if (rows := len(spans)) > MOST_ROWS or not all(
            len(each.tokens) == 1 and each.draws for each in spans
        ):
            return None
        packed = pack(spans, self._page_size)
        self._words[: len(packed)] = packed
        if rows not in self._batches:
            self._batches[rows] = Batch.viewing(self._inputs, Outline.of([1] * rows))
        return self._batches[rows]

    def logits(self, batch: Batch) -> Tensor:
        """Of the batch that was loaded last. Valid until the next call."""
        if (rows := batch.outline.rows) in self._recorded:
            self._recorded[rows][0]()
        else:
            model = self._model
            self._recorded[rows] = self._kernels.record(
                lambda: model.logits(model.forward(batch, self._pool))
            )
        return self._recorded[rows][1]
