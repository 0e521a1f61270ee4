"""POST /v1/completions."""

import codecs
from typing import Annotated, Any

from msgspec import Struct
from pydantic import BeforeValidator, Field

from common.messages import MAX_TOP_SCORES, FinishReason, Score
from loadbalancer.budget import ANSWERS, ECHO_BYTES
from loadbalancer.errors import ApiError
from loadbalancer.http.dialects.openai import Generation, OpenAIDialect, Reply
from loadbalancer.http.generation.answers import Answer, Order, Piece, Served
from loadbalancer.http.generation.dialect import DialectRoute
from loadbalancer.http.generation.options import Count, TokenIds, parse
from loadbalancer.http.generation.written import Written
from loadbalancer.text.constraints import grammar_for
from loadbalancer.text.tokenizer import Text


def _as_a_batch(prompt: Any) -> Any:
    if not isinstance(prompt, str | list):
        raise ValueError("it must be a string, a list of token ids, or a list of either")
    return prompt if prompt and isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]


class CompletionRequest(Generation):
    prompt: Annotated[
        list[str | TokenIds],
        Field(max_length=ANSWERS.most, fail_fast=True),
        BeforeValidator(_as_a_batch, str | list[int] | list[str] | list[list[int]]),
    ]
    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_SCORES)
    add_special_tokens: bool = True


class Logprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class Choice(Struct, omit_defaults=True):
    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    token_ids: list[int] | None = None


class _Offsets:
    """Where each token starts in its choice's text."""

    def __init__(self, first: int) -> None:
        self.next, self._decoder = first, codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, raw: bytes) -> int:
        start, self.next = self.next, self.next + len(self._decoder.decode(raw))
        return start


class Completions(OpenAIDialect):
    kinds = "text_completion", "text_completion"

    def __init__(self, body: bytes, name: str) -> None:
        request = self.request = parse(CompletionRequest, body)
        super().__init__(request, name)
        if request.max_tokens == 0 and not request.echo:
            raise ApiError(400, "max_tokens of 0 asks for nothing. Raise it, or set echo.", "max_tokens")
        self._offsets: dict[Answer, _Offsets] = {}

    def orders(self, served: Served) -> list[Order]:
        request, orders = self.request, []
        served.budget.spend(ANSWERS, len(request.prompt) * request.n, "prompt")
        grammar = grammar_for(request.constraints(), served.text, served.budget)
        score_from = 1 if request.echo and request.logprobs is not None else None
        for prompt in request.prompt:
            tokens = served.tokens(prompt, "prompt", add_special_tokens=request.add_special_tokens)
            order = Order(tokens, request, grammar, request.logprobs, score_from, alias=request.rid)
            orders.append(order)
            if request.echo:
                order.repeats_prompt = True
                order.echo = prompt if isinstance(prompt, str) else served.spelt(tokens, "prompt")
        return orders

    def opening(self, order: Order, served: Served) -> Written:
        written, offsets, text = Written(), _Offsets(0), served.text
        written.grow(Choice(0, order.echo, None, None))
        if self.request.logprobs is not None:
            # Not a token that the tokenizer put in front.
            hidden = {
                token for token in text.special.keys() & order.prompt if text.special[token] not in order.echo
            }
            for run in order.scored_prompt(0):
                served.budget.check()
                logprobs = Logprobs([], [], [], [])
                for token, score in run:
                    _note(logprobs, text, token, score, offsets, token not in hidden)
                served.budget.spend(ECHO_BYTES, written.grow(Choice(0, "", logprobs, None)), "echo")
        return written

    def choice(self, answer: Answer, pieces: list[Piece], served: Served) -> Choice:
        logprobs = None
        if self.request.logprobs is not None:
            if answer not in self._offsets:
                self._offsets[answer] = _Offsets(len(answer.order.echo))
            logprobs, offsets = Logprobs([], [], [], []), self._offsets[answer]
            for piece in pieces:
                if piece.token is not None:
                    shown = not (self.request.skip_special_tokens and piece.token in served.text.special)
                    _note(logprobs, served.text, piece.token, piece.score, offsets, shown)
        text = "".join([piece.text for piece in pieces])
        return Choice(answer.index, text, logprobs, pieces[-1].finish, self.token_ids(pieces))


def _note(
    logprobs: Logprobs, text: Text, token: int, score: Score | None, offsets: _Offsets, shown: bool
) -> None:
    top = [*score.top, (token, score.logprob)] if score else []
    logprobs.tokens.append(text.token_text(token))
    logprobs.token_logprobs.append(score.logprob if score else None)
    logprobs.top_logprobs.append({text.token_text(each): logprob for each, logprob in top} or None)
    logprobs.text_offset.append(offsets.of(text.token_bytes(token) if shown else b""))


ROUTE = DialectRoute(
    "/v1/completions", "Continue prompts", Completions, CompletionRequest, Reply[Choice], "cmpl", {"prompt"}
)
