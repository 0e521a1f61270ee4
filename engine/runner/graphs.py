"""CUDA graphs for decode steps, whose kernels are too short to launch one by one."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.memory import upload
from engine.models.decoder import Decoder
from engine.runner.batches import pack, packed_size
from engine.scheduler.step import Span

Launch = Callable[[], None]


class CudaRecorder:
    """Records launches as graphs that share their working memory."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, launch: Launch) -> Launch:
        launch()  # compiles kernels and sets up cuBLAS, which a capture must not do
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes calls that the default mode forbids during a capture.
        with torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"):
            launch()
        return graph.replay


class DecodeGraphs:
    """One graph for each of a few batch sizes. A step is padded up to the next."""

    @torch.inference_mode()
    def __init__(
        self,
        model: Decoder,
        pool: Tensor,
        max_batch: int,
        max_tokens: int,
        record: Callable[[Launch], Launch],
    ) -> None:
        self._model, self._pool, self._page_size = model, pool, pool.shape[4]
        smaller = (size for size in (1, 2, 4, 8, *range(16, max_batch, 16)) if size < max_batch)
        self._sizes = [*smaller, max_batch]
        pages = max_batch * -(-max_tokens // self._page_size)
        self._inputs = torch.zeros(packed_size(max_batch, pages), dtype=torch.int32, device=pool.device)
        self._logits = torch.empty(max_batch, model.config.vocab_size, device=pool.device)
        self._batches = {size: Batch.viewing(self._inputs, [1] * size) for size in self._sizes}
        # Largest first, so that the smaller ones fit in its memory.
        self._replays = {size: record(self._launcher(size)) for size in reversed(self._sizes)}

    def _launcher(self, size: int) -> Launch:
        batch = self._load([], size)

        def launch() -> None:
            self._logits[:size] = self._model.logits(self._model.forward(batch, self._pool))

        return launch

    def _load(self, spans: list[Span], size: int) -> Batch:
        packed = pack(spans, self._page_size, padding=size - len(spans))
        self._inputs[: len(packed)].copy_(upload(packed, self._inputs.device))
        return self._batches[size]

    def covers(self, spans: list[Span]) -> bool:
        # One that draws has no token of its prompt left to score.
        return len(spans) <= self._sizes[-1] and all(len(span.tokens) == 1 and span.draws for span in spans)

    def load(self, spans: list[Span]) -> Batch:
        return self._load(spans, self._sizes[bisect_left(self._sizes, len(spans))])

    def logits(self, batch: Batch) -> Tensor:
        """Of the batch that was loaded last, padding included. Valid until the next call."""
        self._replays[len(batch.tokens)]()
        return self._logits
