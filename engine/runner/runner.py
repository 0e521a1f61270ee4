"""Runs one step on the device."""

from array import array
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from engine.cache.layout import KVLayout
from engine.kernels.memory import host_memory, upload
from engine.models.decoder import Decoder
from engine.runner.batches import batch_of
from engine.runner.checksums import MODULUS, copies_of_a_head, own_part
from engine.runner.graphs import Graphs
from engine.runner.tapes import Tapes
from engine.sampling.sampler import Drawn, choose, costliest_draw, score
from engine.scheduler.step import HANDOFF, Kind, Result, Scoring, Span
from kvtransfer import Buffer, shared_buffer, wrap
from kvtransfer.buffers import SharedBuffer
from kvtransfer.device_buffer import device_memory

ROWS_AT_ONCE = 128  # of logits, where a prompt is scored


class Forward(NamedTuple):
    logits: Tensor  # for each span that draws
    scores: dict[int, list[Drawn]]  # by a span's place in the step
    finished: list["array[int]"]  # each span's pages that nothing writes to afterwards
    checksums: Tensor


def allocate_pool(layout: KVLayout, pages: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return view_pool(pool_buffer(pages * layout.page_bytes, device, shared=False), layout, dtype)


def pool_buffer(size: int, device: torch.device, *, shared: bool) -> Buffer:
    if device.type == "cuda":
        return wrap(device_memory(size, device))
    return shared_buffer(size) if shared else wrap(host_memory(size))


def view_pool(buffer: Buffer, layout: KVLayout, dtype: torch.dtype) -> Tensor:
    return torch.as_tensor(buffer.array).view(dtype).view(-1, *layout.page_shape)


class Runner:
    def __init__(
        self, model: Decoder, pool: Tensor, graphs: Graphs | Tapes | None = None, buffer: Buffer | None = None
    ) -> None:
        self.model, self.pool, self._graphs = model, pool, graphs
        self._shared = buffer if isinstance(buffer, SharedBuffer) else None  # the pool's
        self._page_size = pool.shape[4]
        self._begun: Forward | None = None
        self._drawn: Drawn | None = None  # the last step's tokens

    @property
    def runs_ahead(self) -> bool:
        """Only a GPU works by itself. On a CPU a step ahead would hold back the tokens of the last."""
        return self.pool.is_cuda

    @torch.inference_mode()
    def run(self, spans: list[Span], ahead: list[Span] | None = None) -> list[Result]:
        """On return the device has finished `spans`, and may have begun `ahead`, which must be run next."""
        logits, scored, finished, checksums = self._begun or self.forward(spans, self._drawn)
        rows = [span.draws for span in spans if span.draws]
        chosen = choose(self.model.kernels, logits, rows) if rows else None
        checksums = checksums.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream().record_event() if self.pool.is_cuda else None
        self._begun, self._drawn = None, chosen
        # Launching a prompt's kernels one by one would hold these tokens back, and count as their time.
        if ahead and all(len(span.tokens) == 1 for span in ahead):
            self._begun = self.forward(ahead, self._drawn)
        if done:
            done.synchronize()  # even with no token to wait for: transports ignore stream order
        samples, results = chosen.samples() if chosen else [], []
        scores = {at: [each for part in parts for each in part.scores()] for at, parts in scored.items()}
        sums, drawn = (each % MODULUS for each in checksums.tolist()), 0
        for at, span in enumerate(spans):
            summed = [(page, next(sums)) for page in finished[at]] if finished[at] else ()
            result = samples[drawn : (drawn := drawn + len(span.draws))], scores.get(at, ()), summed
            results.append(tuple.__new__(Result, result))  # in a third of its constructor's time
        return results

    @torch.inference_mode()
    def forward(self, spans: list[Span], drawn: Drawn | None = None) -> Forward:
        """It is all that a rank other than the first does. `drawn` has the last step's tokens."""
        computed = self._compute(spans, drawn)
        finished = [span.finished_pages(self._page_size) for span in spans]
        return Forward(*computed, finished, self.checksums([page for each in finished for page in each]))

    def checksums(self, pages: list[int]) -> Tensor:
        """On a GPU they are queued behind this step's writes, and before those of the step ahead."""
        if not pages:
            return torch.empty(0, dtype=torch.int64)
        group, heads = self.model.group, self.model.config.num_key_value_heads
        ours = own_part(self.model.kernels, self.pool, pages, group.shard, heads).sum(1)
        is_copy = group.shard.rank % copies_of_a_head(group.shard.size, heads)
        return group.sum(ours.zero_() if is_copy else ours)

    def _compute(self, spans: list[Span], drawn: Drawn | None) -> tuple[Tensor, dict[int, list[Drawn]]]:
        # First, so that the model's last sum across ranks also says that all have finished with the pool.
        for span in spans:
            if self._shared:
                self._prepare_new_pages(self._shared, span)
            if span.copy_from is not None:
                self.pool[span.pages[span.start // self._page_size]] = self.pool[span.copy_from]
            if span.kind is HANDOFF and (used := span.end % self._page_size):
                self.pool[span.pages[span.end // self._page_size], :, :, :, used:] = 0
        padded = self._graphs and self._graphs.load(spans)
        batch = padded or batch_of(spans, self._page_size, self.model.device)
        if any(span.tokens[0] < 0 for span in spans):
            self._fill_in(batch.tokens, drawn)
        if padded and isinstance(self._graphs, Tapes):
            return self._graphs.logits(batch), {}
        ends = list(accumulate(len(span.tokens) for span in spans))
        rows = [end - 1 for end, span in zip(ends, spans, strict=True) if span.draws]
        wanted = (
            upload(torch.tensor(rows, dtype=torch.int64), self.model.device) if len(rows) < ends[-1] else None
        )
        if padded or any(span.scoring for span in spans):
            hidden = (
                self._graphs.hidden(batch)
                if padded and isinstance(self._graphs, Graphs)
                else self.model.forward(batch, self.pool)
            )
            scored = {
                at: self._score(hidden[ends[at] - len(span.tokens) + span.scoring.row :], span.scoring)
                for at, span in enumerate(spans)
                if span.scoring
            }
            hidden = hidden[: ends[-1]] if wanted is None else hidden[wanted]
        else:
            hidden, scored = self.model.forward(batch, self.pool, wanted), {}
        if not rows:
            return hidden.new_empty(0, self.model.config.vocab_size, dtype=torch.float32), scored
        return self.model.logits(hidden), scored

    def _prepare_new_pages(self, buffer: SharedBuffer, span: Span) -> None:
        for page in span.pages[-(-span.start // self._page_size) : -(-span.end // self._page_size)]:
            size = buffer.size // len(self.pool)
            buffer.prepare(page * size, size)

    def _fill_in(self, tokens: Tensor, drawn: Drawn | None) -> None:
        """Only the first rank has drawn. The others add nothing to its tokens."""
        ours = drawn.tokens.index_select(0, (~tokens).clamp_(min=0)) if drawn else torch.zeros_like(tokens)
        torch.where(tokens < 0, self.model.group.sum(ours), tokens, out=tokens)

    def _score(self, hidden: Tensor, scoring: Scoring) -> list[Drawn]:
        model, (_, tokens, top) = self.model, scoring
        parts = (slice(at, min(at + ROWS_AT_ONCE, len(tokens))) for at in range(0, len(tokens), ROWS_AT_ONCE))
        return [score(model.kernels, model.logits(hidden[part]), tokens[part], top) for part in parts]

    def warm_up(self, tokens: int, sequences: int) -> None:
        """Runs a step of that size, and then a decode step, before any request waits for a compiler.

        It writes to the pool, so it must come before any page is in use.
        """
        each = max(2, tokens // sequences)
        pages = array("i", [0] * -(-each // self._page_size))
        draw = costliest_draw()
        self.run([Span(Kind.HANDOFF, [0] * each, 0, pages, [draw])] * sequences)
        self.run([Span(Kind.STREAM, [0], each - 1, pages, [draw])])
