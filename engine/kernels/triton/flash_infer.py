"""FlashInfer's prefill attention, as a candidate where that optional package is installed.

It plans each step on the host, so it serves only the steps that no graph replays.
"""

import functools
import importlib
import importlib.util
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.triton.paged import Paged

WORKSPACE_BYTES = 128 << 20  # as its manual advises
HEAD_DIMS = (64, 128, 256)


@functools.cache
def installed() -> bool:
    return importlib.util.find_spec("flashinfer") is not None


class FlashInfer:
    def __init__(self) -> None:
        self._wrappers: dict[int, Any] = {}  # by window, since a plan holds for one
        self._planned: dict[int, Batch] = {}
        self._workspace: Tensor | None = None

    @staticmethod
    def accepts(paged: Paged, batch: Batch) -> bool:
        dtype = paged.queries.dtype
        suits = paged.heads.dim in HEAD_DIMS and dtype.itemsize == 2 and paged.cache.dtype == dtype
        return suits and paged.heads.softmax.is_plain and batch.sizes is not None and installed()

    def chunks(self, paged: Paged, batch: Batch) -> None:
        """For all that follows the batch's leading streams."""
        heads, (streams, ours) = paged.heads, batch.halves()
        if self._planned.get(heads.window) is not batch:
            self._plan(paged, ours, batch.table[sum(streams.pages(heads.page_size)) :])
            self._planned[heads.window] = batch
        shape = heads.kv_heads * heads.group, heads.dim
        queries, out = (
            each[streams.outline.rows :, : shape[0] * shape[1]].unflatten(1, shape)
            for each in (paged.queries, paged.out)
        )
        self._wrappers[heads.window].run(queries, paged.cache.unbind(2), out=out)

    def _plan(self, paged: Paged, batch: Batch, table: Tensor) -> None:
        assert batch.sizes is not None
        heads = paged.heads
        if self._workspace is None:
            self._workspace = table.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
        if heads.window not in self._wrappers:
            wrapper = importlib.import_module("flashinfer").BatchPrefillWithPagedKVCacheWrapper
            self._wrappers[heads.window] = wrapper(self._workspace, "HND")
        # It is not shown the pages before a window, which may be gone. It counts positions from the end.
        gone = [
            heads.softmax.oldest(length - count, heads.window) // heads.page_size
            for count, length in batch.sizes
        ]
        counts = batch.pages(heads.page_size)
        parts = [part[skip:] for part, skip in zip(table[: sum(counts)].split(counts), gone, strict=True)]
        # These stay on the host, or it would fetch them back.
        rows, pages, last_pages = (
            torch.tensor(list(each), dtype=torch.int32)
            for each in (
                accumulate((count for count, _ in batch.sizes), initial=0),
                accumulate(map(len, parts), initial=0),
                ((length - 1) % heads.page_size + 1 for _, length in batch.sizes),
            )
        )
        self._wrappers[heads.window].plan(
            rows, pages, torch.cat(parts), last_pages, heads.kv_heads * heads.group, heads.kv_heads,
            heads.dim, heads.page_size, causal=True, sm_scale=paged.scale, window_left=heads.window - 1,
            q_data_type=paged.queries.dtype,
        )  # fmt: skip
