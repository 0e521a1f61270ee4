"""One attempt at one request, as a worker sees it: n of m tokens computed."""

from array import array
from enum import Enum, auto
from typing import Literal

from msgspec.structs import replace

from common.messages import Decode, FinishReason, Prefill, Score, Scored, Submit
from engine.scheduler.prompt import Prompt
from engine.scheduler.step import Draw, History, Scoring, Span

Phase = Literal["queue", "prefill", "transfer", "decode"]  # as metrics and traces know them
UNCACHED = -1  # an era that never comes
_new = tuple.__new__


class State(Enum):
    PREPARING = auto()  # its grammar is being compiled
    WAITING = auto()  # owns no pages
    PULLING = auto()  # its pages are being filled from another worker
    RUNNING = auto()
    HELD = auto()  # computed, and kept for another worker to pull
    ENDED = auto()


def sequence_key(fingerprint: str, request: str, attempt: int) -> str:
    """Also the name of its hold, which a worker with another fingerprint therefore cannot claim."""
    return f"{fingerprint[:32]}/{request}/{attempt}"


class Sequence:
    def __init__(self, submit: Submit, prompt: Prompt, client: bytes, fingerprint: str) -> None:
        self.key = sequence_key(fingerprint, submit.job.id, submit.attempt)
        self.job, self.attempt, self.client = submit.job, submit.attempt, client
        self.hand_off = isinstance(submit.task, Prefill)
        self.asked_to_move = False
        self.needs_pull = isinstance(submit.task, Decode)
        self.evict_first_from = submit.evict_first_from
        self.awaits_loan = False
        self.patient_until: float | None = None  # while it may wait for pages that are on their way here
        self.prompt, self.output = prompt, submit.output[:]
        self.length = len(prompt.tokens) + len(self.output)
        self.era = UNCACHED  # the pool's, when its KV was begun. Its pages are cached only while that lasts
        self.state = State.WAITING
        self.phase: Phase | None = None
        self.pages = array("i")
        self.computed = 0  # the leading tokens that have their KV
        self.named = 0  # the leading pages that the prefix cache has been told of
        self.borrowed: int | None = None  # its family's last, partial page, until it has its own copy
        self.is_family = bool(submit.choices)
        self.wanted = submit.requests  # those that are not cancelled
        self.width = max(self.wanted.values()) + 1  # tokens to sample
        distinct = prompt.distinct if self.job.sampling.repetition_penalty != 1 else None
        self.history = History(self.job, self.output, len(prompt.tokens), distinct)
        scores = self.job.score_from is not None and not (submit.output or self.needs_pull)
        self.to_score = range(self.job.score_from or 0, len(self.job.prompt) if scores else 0)
        self._longest = len(self.job.prompt) + self.job.max_tokens
        self._steered = self.job.sampling.steers or bool(self.job.grammar)
        self._fingerprint = fingerprint
        self._names: list[bytes] = []  # of its pages after the prompt's full ones, so far

    def append(self, token: int) -> None:
        self.output.append(token)
        self.length += 1

    def tokens(self, start: int, end: int) -> list[int]:
        if start >= (size := len(self.prompt.tokens)):
            return self.output[start - size : end - size]
        return self.prompt.tokens[start:end] + self.output[: max(0, end - size)]

    @property
    def pending(self) -> int:
        return self.length - self.computed

    @property
    def generated(self) -> int:
        return len(self.output)

    @property
    def unread(self) -> int:
        """The tokens of its prompt that this worker has yet to compute."""
        return 0 if self.needs_pull else max(0, len(self.job.prompt) - self.computed)

    @property
    def reusable(self) -> int:
        """How many of its tokens need not be run, if their KV can be found."""
        # A token is run for its logits, unless another worker has sampled from them already.
        return self.to_score.start - 1 if self.to_score else self.length - (not self.needs_pull)

    @property
    def is_streaming(self) -> bool:
        """Whether a step does nothing for it but turn one token into the next."""
        return (
            self.phase == "decode"
            and self.length == self.computed + 1
            and not self.asked_to_move
            and self.borrowed is None
        )

    @property
    def ends_next(self) -> bool:
        return self.length + 1 == self._longest

    def finish(self, token: int) -> FinishReason | None:
        """If this were its next."""
        if token in self.job.stop_tokens:
            return "stop"
        return "length" if self.ends_next else None

    def span(self, count: int) -> Span:
        """It shares the list of pages, which does not change while the runner reads it."""
        job, start, end = self.job, self.computed, self.computed + count
        if self.phase == "decode" and end == self.length and not self.hand_off:
            return self._stream_span(self.tokens(start, end), start, end)
        draws, scoring = [], None
        if end == self.length:
            history = self.history if self._steered else None
            choices = range(job.choice, job.choice + self.width)
            draws = [Draw(job.sampling, each, self.generated, job.top_scores, history) for each in choices]
        if scored := self.scored_by(count):
            tokens = self.tokens(scored.start, scored.stop)
            scoring = Scoring(scored.start - 1 - start, tokens, job.top_scores or 0)
        scrub = self.hand_off and bool(draws)
        return Span(self.tokens(start, end), start, self.pages, draws, scrub, self.borrowed, scoring)

    def span_after(self, draw: int) -> Span:
        """For the token that it is about to get, as that draw of the step under way."""
        return self._stream_span([~draw], self.computed + 1, self.computed + 2)

    def _stream_span(self, tokens: list[int], start: int, end: int) -> Span:
        # Nearly every span is of this kind, and a named tuple's constructor is most of its cost.
        job, history = self.job, self.history if self._steered else None
        draw = _new(Draw, (job.sampling, job.choice, end - len(job.prompt), job.top_scores, history))
        return _new(Span, (tokens, start, self.pages, (draw,), False, self.borrowed, None))

    def scored_by(self, count: int) -> range:
        """The tokens whose scores its next step gives."""
        return range(self.to_score.start, min(self.to_score.stop, self.computed + count + 1))

    def score(self, tokens: range, scores: list[Score]) -> list[Scored]:
        self.to_score = self.to_score[len(tokens) :]
        family = list(self.wanted)  # empty, if it was cancelled during the step
        return [Scored(first, self.attempt, tokens.start, scores, family[1:]) for first in family[:1]]

    def heir(self, request: str, token: int) -> "Sequence":
        """One of its family, from its first token on."""
        job = replace(self.job, id=request, choice=self.job.choice + self.wanted[request])
        submit = Submit(job, self.attempt, output=[*self.output, token])
        heir = Sequence(submit, self.prompt, self.client, self._fingerprint)
        heir.history.grammar, heir.era = self.history.grammar, self.era
        return heir

    def page_name(self, index: int) -> bytes:
        prompt, names = self.prompt, self._names
        if index < prompt.full_pages:
            return prompt.page_name(index)
        if (known := prompt.full_pages + len(names)) <= index:
            size, after = prompt.key.kv.page_size, self.page_name(known - 1) if known else None
            names += prompt.key.page_names(self.tokens(known * size, (index + 1) * size), after)
        return names[index - prompt.full_pages]
