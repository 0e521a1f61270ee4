"""Runs one step on the device."""

from array import array
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from common.messages import Sampling, Score
from engine.cache.layout import KVLayout
from engine.kernels.memory import host_memory, upload
from engine.models.decoder import Decoder
from engine.runner.batches import batch_of
from engine.runner.checksums import MODULUS, copies_of_a_head, own_part
from engine.runner.graphs import DecodeGraphs
from engine.sampling.sampler import Chosen, choose
from engine.sampling.scoring import log_probabilities, scores
from engine.scheduler.step import HANDOFF, Draw, Kind, Result, Sample, Scoring, Span
from kvtransfer import Buffer, shared_buffer, wrap
from kvtransfer.device_buffer import device_memory

ROWS_AT_ONCE = 128  # of logits, where a step has more of them than it has sequences


class Forward(NamedTuple):
    logits: Tensor  # for each span that draws
    scores: dict[int, list[Score]]  # by a span's place in the step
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
    def __init__(self, model: Decoder, pool: Tensor, graphs: DecodeGraphs | None = None) -> None:
        self.model, self.pool, self._graphs = model, pool, graphs
        self._page_size = pool.shape[4]
        self._begun: Forward | None = None
        self._drawn: Tensor | None = None  # the last step's tokens

    @property
    def runs_ahead(self) -> bool:
        """Only a GPU works by itself. On a CPU a step ahead would hold back the tokens of the last."""
        return self.pool.is_cuda

    @torch.inference_mode()
    def run(self, spans: list[Span], ahead: list[Span] | None = None) -> list[Result]:
        """On return the device has finished `spans`, and may have begun `ahead`, which must be run next."""
        logits, scored, finished, checksums = self._begun or self.forward(spans, self._drawn)
        chosen = self._choose(logits, spans)
        tokens, checksums = (each.to("cpu", non_blocking=True) for each in (chosen.tokens, checksums))
        done = torch.cuda.current_stream().record_event() if self.pool.is_cuda else None
        self._begun, self._drawn = None, chosen.tokens
        # Launching a prompt's kernels one by one would hold these tokens back, and count as their time.
        if ahead and all(len(span.tokens) == 1 for span in ahead):
            self._begun = self.forward(ahead, self._drawn)
        if done:
            done.synchronize()  # even with no token to wait for: transports ignore stream order
        samples, results = list(map(Sample, tokens.tolist(), chosen.scores, chosen.errors)), []
        sums, drawn = (each % MODULUS for each in checksums.tolist()), 0
        for at, span in enumerate(spans):
            summed = [(page, next(sums)) for page in finished[at]] if finished[at] else ()
            result = samples[drawn : (drawn := drawn + len(span.draws))], scored.get(at, ()), summed
            results.append(tuple.__new__(Result, result))  # in a third of its constructor's time
        return results

    def _choose(self, logits: Tensor, spans: list[Span]) -> Chosen:
        draws = [draw for span in spans for draw in span.draws]
        if len(draws) == len(logits):
            return choose(logits, draws)
        rows = [row for row, span in enumerate(each for each in spans if each.draws) for _ in span.draws]
        return Chosen.joined([choose(logits[rows[part]], draws[part]) for part in _parts(len(rows))])

    @torch.inference_mode()
    def forward(self, spans: list[Span], drawn: Tensor | None = None) -> Forward:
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

    def _compute(self, spans: list[Span], drawn: Tensor | None) -> tuple[Tensor, dict[int, list[Score]]]:
        # First, so that the model's last sum across ranks also says that all have finished with the pool.
        for span in spans:
            if span.copy_from is not None:
                self.pool[span.pages[span.start // self._page_size]] = self.pool[span.copy_from]
            if span.kind is HANDOFF and (used := span.end % self._page_size):
                self.pool[span.pages[span.end // self._page_size], :, :, :, used:] = 0
        graphs = self._graphs if self._graphs and self._graphs.covers(spans) else None
        batch = graphs.load(spans) if graphs else batch_of(spans, self._page_size, self.model.device)
        if any(span.tokens[0] < 0 for span in spans):
            self._fill_in(batch.tokens, drawn)
        if graphs:
            return graphs.logits(batch)[: len(spans)], {}
        ends = list(accumulate(len(span.tokens) for span in spans))
        rows = [end - 1 for end, span in zip(ends, spans, strict=True) if span.draws]
        wanted = (
            upload(torch.tensor(rows, dtype=torch.int64), self.model.device) if len(rows) < ends[-1] else None
        )
        if any(span.scoring for span in spans):
            hidden = self.model.forward(batch, self.pool)
            scored = {
                at: self._score(hidden[ends[at] - len(span.tokens) + span.scoring.row :], span.scoring)
                for at, span in enumerate(spans)
                if span.scoring
            }
            hidden = hidden if wanted is None else hidden[wanted]
        else:
            hidden, scored = self.model.forward(batch, self.pool, wanted), {}
        if not rows:
            return hidden.new_empty(0, self.model.config.vocab_size, dtype=torch.float32), scored
        return self.model.logits(hidden), scored

    def _fill_in(self, tokens: Tensor, drawn: Tensor | None) -> None:
        """Only the first rank has drawn. The others add nothing to its tokens."""
        ours = torch.zeros_like(tokens) if drawn is None else drawn[(~tokens).clamp(min=0)].int()
        tokens.copy_(torch.where(tokens < 0, self.model.group.sum(ours), tokens))

    def _score(self, hidden: Tensor, scoring: Scoring) -> list[Score]:
        found: list[Score] = []
        for part in _parts(len(scoring.tokens)):
            tokens, logprobs = scoring.tokens[part], log_probabilities(self.model.logits(hidden[part]))
            found += scores(logprobs, tokens, [scoring.top_scores] * len(tokens))
        return found

    def warm_up(self, tokens: int, sequences: int) -> None:
        """Runs a step of that size, and then a decode step, before any request waits for a compiler.

        It writes to the pool, so it must come before any page is in use.
        """
        each = max(2, tokens // sequences)
        pages = array("i", [0] * -(-each // self._page_size))
        draw = Draw(Sampling(temperature=1.0, top_k=self.model.config.vocab_size, top_p=0.9), 0, 0)
        self.run([Span(Kind.HANDOFF, [0] * each, 0, pages, [draw])] * sequences)
        self.run([Span(Kind.STREAM, [0], each - 1, pages, [draw])])


def _parts(count: int) -> list[slice]:
    return [slice(first, min(first + ROWS_AT_ONCE, count)) for first in range(0, count, ROWS_AT_ONCE)]
