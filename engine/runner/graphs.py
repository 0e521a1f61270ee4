"""CUDA graphs for the steps whose kernels are too short to launch one by one."""

from bisect import bisect_left
from collections.abc import Callable

import torch

from engine.kernels.batch import Batch, Outline
from engine.kernels.memory import upload
from engine.runner.batches import as_tensor, pack, packed_size
from engine.runner.networks import Network, States
from engine.scheduler.step import Span

Launch = Callable[[], None]

MIXED_ROWS = (16, *range(32, 256, 32), *range(256, 512, 64), *range(512, 1025, 128))
MOST_CHUNKS = 16  # each costs every mixed step some idle programs
# Of prompts' tokens times their contexts. Past it, attention hides the launches and is faster outside.
MOST_SCORES = 1 << 22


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


class Graphs:
    """One graph for each of a few sizes of step, with or without prompts. A step is padded up to the next."""

    @torch.inference_mode()
    def __init__(
        self,
        network: Network,
        max_running: int,
        max_tokens: int,
        chunk_size: int,
        record: Callable[[Launch], Launch],
    ) -> None:
        self._network, self._page_size = network, network.pool.shape[4]
        self._max_running = max_running
        streams = [size for size in (1, 2, 4, 8, *range(16, max_running, 16)) if size < max_running]
        mixed = MIXED_ROWS[: 1 + bisect_left(MIXED_ROWS, chunk_size + max_running)]
        # Each list is in order of size. A mixed step's padding is one more sequence.
        self._decoding = [Outline(size, size, size, 0) for size in (*streams, max_running)]
        self._mixed = [
            Outline(rows, min(rows, max_running) + 1, min(rows, max_running) + 1, MOST_CHUNKS + 1)
            for rows in mixed
        ]
        outlines = sorted(self._decoding + self._mixed, reverse=True)  # so the smaller reuse its memory
        pages = max_running * -(-max_tokens // self._page_size)
        packed = max(packed_size(outline, pages) for outline in outlines)
        self._inputs = torch.zeros(packed, dtype=torch.int32, device=network.pool.device)
        self._fed = network.room(outlines[0].rows, network.takes)
        self._results = network.room(outlines[0].rows, network.gives)
        self._batches = {outline: Batch.viewing(self._inputs, outline) for outline in outlines}
        self._replays = {outline: record(self._launcher(outline)) for outline in outlines}

    def _launcher(self, outline: Outline) -> Launch:
        batch = self._load([], outline)

        def launch() -> None:
            results = self._network.forward(batch, None, tuple(each[: outline.rows] for each in self._fed))
            for kept, result in zip(self._results, results, strict=True):
                kept[: outline.rows] = result

        return launch

    def _load(self, spans: list[Span], outline: Outline) -> Batch:
        spare = outline.sequences - len(spans)
        padding = [1] * spare
        if outline.chunks:
            padding = [outline.rows - sum(len(span.tokens) for span in spans)] + [0] * (spare - 1)
        packed = as_tensor(pack(spans, self._page_size, padding))
        self._inputs[: len(packed)].copy_(upload(packed, self._inputs.device))
        return self._batches[outline]

    def load(self, spans: list[Span]) -> Batch | None:
        step = Outline.of([len(span.tokens) for span in spans])
        outlines = self._mixed if step.chunks else self._decoding
        if step.sequences > self._max_running or step.chunks > MOST_CHUNKS or step.rows > outlines[-1].rows:
            return None
        if (
            step.chunks
            and sum(len(each.tokens) * each.end for each in spans if each.tokens[1:2]) > MOST_SCORES
        ):
            return None
        return self._load(spans, next(each for each in outlines if each.rows >= step.rows))

    def run(self, batch: Batch, fed: States) -> States:
        for ours, given in zip(self._fed, fed, strict=True):
            ours[: len(given)] = given
        self._replays[batch.outline]()
        return self._results
