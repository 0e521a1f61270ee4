"""Draft models of symbols. They guess right unless they mean not to, and refuse to read wrong KV."""

from engine.scheduler.step import Kind
from tests.simulator.model import PAGE, VOCABULARY, Memory


class DraftModel(Memory):
    """It is also the draft's part of the pool. Its KV is its `name`'s own."""

    accuracy = 0.75

    def __init__(self, pages, name, rng):
        super().__init__(pages)
        self._name, self._rng = len(name), rng

    def drafts(self, span, truth):
        right = truth.tokens[span.start + 1 :][: span.drafting.drafts]
        right += [0] * (span.drafting.drafts - len(right))
        return [
            token if self._rng.random() < self.accuracy else self._rng.randrange(VOCABULARY)
            for token in right
        ]

    def finish(self, span):
        """Returns the checksums of the pages that the span has finished."""
        if span.kind is Kind.HANDOFF and span.drafting.end == span.end:
            self._write(span, span.end, [None] * (-span.end % PAGE))
        return [self.checksum(span.pages[at]) for at in span.finished_draft_pages(PAGE)]

    def _write(self, span, start, slots):
        for at, slot in enumerate(slots, start):
            assert span.pages[at // PAGE] not in self.marks, "a step writes to draft KV that is marked"
            self.pages[span.pages[at // PAGE]][at % PAGE] = slot


class Standalone(DraftModel):
    def run(self, span, truth, slots, samples):
        start, end, tokens, *_ = span.drafting
        assert tokens == truth.tokens[start : start + len(tokens)], "the draft model runs the wrong tokens"
        right = [hash((self._name, slot)) for slot in truth.slots[: span.start] + slots]
        assert self.read(span.pages)[:start] == right[:start], "the draft model reads wrong KV"
        self._write(span, start, right[start:end])


class Head(DraftModel):
    def __init__(self, *given):
        super().__init__(*given)
        self.states = []  # the last step's: the slot of each row that drew

    def drafts(self, span, truth):
        assert self.states[span.drafting.state] == truth.slots[span.start - 1], (
            "a head drafts from a wrong state"
        )
        seen, right = self.read(span.pages), self._slots(truth.slots, truth.tokens[1:])
        kept = [at for at in range(span.start) if at // PAGE not in span.drafting.gaps]
        assert all(seen[at] == right[at] for at in kept), "a head reads wrong KV"
        return super().drafts(span, truth)

    def run(self, span, truth, slots, samples):
        following = [*span.drafting.tokens, *(each.token for each in samples)]
        self._write(span, span.start, self._slots(slots, following))

    def _slots(self, slots, following):
        return [hash((self._name, *each)) for each in zip(slots, following, strict=False)]


class Forcing:
    """Stands in for a grammar's steering. It forces up to three tokens, of which some are wrong."""

    def __init__(self, output, truth):
        self._output, self._answer = output, truth.answer

    def forced(self, most):
        ahead = self._answer[len(self._output) :][: min(most, self._output[-1] % 4)]
        return [token if token % 5 else token + 1 for token in ahead]


MODELS = {"standalone": Standalone, "eagle3": Head, "nextn": Head}
