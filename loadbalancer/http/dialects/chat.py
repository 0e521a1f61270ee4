"""POST /v1/chat/completions."""

import secrets
from collections import Counter
from typing import Annotated, Any, Literal

from msgspec import UNSET, Struct, UnsetType
from pydantic import BeforeValidator, Field

from common.messages import MAX_TOP_SCORES
from loadbalancer.errors import ApiError
from loadbalancer.http.dialects.messages import Conversation, Messages, Tool
from loadbalancer.http.dialects.openai import Generation, OpenAIDialect, Reply
from loadbalancer.http.generation.answers import Answer, Order, Piece, Served
from loadbalancer.http.generation.dialect import DialectRoute
from loadbalancer.http.generation.options import Group, parse
from loadbalancer.text.parser import Part, whole
from loadbalancer.text.tokenizer import Text
from loadbalancer.text.turn import turn_for

Finish = Literal["stop", "length", "tool_calls"]


class Reasoning(Group):
    """As SGLang and gateways spell it."""

    lacking = {"exclude": [False], "max_tokens": []}

    effort: str | None = None
    enabled: bool | None = None


class ChatRequest(Generation, Conversation):
    lacking = Generation.lacking | {
        "audio": [],
        "chat_template": [],
        "documents": [[]],
        "echo": [False],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "include_reasoning": [True],
        "input_ids": [],
        "modalities": [["text"]],
        "task": [],
        "web_search_options": [],
    }

    messages: Messages
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_SCORES)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    add_special_tokens: bool = False  # the template writes BOS itself, if the model wants one
    # Other servers ignore one that is not an object.
    reasoning: Annotated[
        Reasoning, BeforeValidator(lambda given: given if isinstance(given, dict) else {})
    ] = Reasoning()

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self.reasoning_effort = self.reasoning.effort or self.reasoning_effort
        if self.reasoning.enabled is not None:
            switches = dict.fromkeys(("enable_thinking", "thinking"), self.reasoning.enabled)
            self.chat_template_kwargs = switches | self.chat_template_kwargs


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class FunctionCall(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    index: int
    id: str
    type: Literal["function"]
    function: FunctionCall


class Said(Struct, omit_defaults=True):
    content: str | None
    role: Literal["assistant"] | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class ChatChoice(Struct, omit_defaults=True):
    index: int
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None
    message: Said | UnsetType = UNSET
    delta: Said | UnsetType = UNSET  # in a stream
    token_ids: list[int] | None = None


class Chat(OpenAIDialect[ChatRequest]):
    kinds = "chat.completion", "chat.completion.chunk"
    templated = True

    def __init__(self, body: bytes, name: str) -> None:
        super().__init__(request := parse(ChatRequest, body), name)
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs. Set that to true.", "top_logprobs")
        self._calls = Counter[Answer]()
        self.constrained |= request.tool_choice not in ("auto", "none")
        self.constrained |= any(tool.function.strict for tool in request.tools)

    def orders(self, served: Served) -> list[Order]:
        request, choice = self.request, self.request.tool_choice
        chat = request.chat()._replace(separate_reasoning=request.separate_reasoning)
        if isinstance(choice, Tool):
            named = frozenset([choice.function.name])
            chat = chat._replace(tool_choice="required", allowed=named, parallel_calls=False)
        else:
            chat = chat._replace(tool_choice=choice, parallel_calls=request.parallel_tool_calls)
        turn = turn_for(chat, request.constraints(), served.text, served.style, served.budget)
        tokens = served.tokens(turn.prompt, "messages", add_special_tokens=request.add_special_tokens)
        top = request.top_logprobs if request.logprobs else None
        order = Order(tokens, request, turn.grammar, top, markers=turn.markers, parser=turn.parser)
        order.continues, order.alias = chat.continue_final_message, request.rid
        return [order]

    def delta(self, answer: Answer, pieces: list[Piece], served: Served) -> ChatChoice:
        finish: Finish | None = pieces[-1].finish
        said = self._said(answer, [part for piece in pieces for part in piece.parts], last=finish is not None)
        # The role comes with the first token, so that clients time that and not an empty chunk.
        said.role = "assistant" if pieces[0].place == 0 else None
        finish = "tool_calls" if finish == "stop" and self._calls[answer] else finish
        logprobs = _logprobs(pieces, served.text) if self.request.logprobs else None
        message, delta = (UNSET, said) if self.stream else (said, UNSET)
        return ChatChoice(answer.index, logprobs, finish, message, delta, self.token_ids(pieces))

    def _said(self, answer: Answer, parts: list[Part], *, last: bool) -> Said:
        reasoning, text, made = whole(parts)
        calls = []
        for function in made:
            # Mistral's templates take no id but nine letters or digits.
            name = secrets.token_hex(5)[:9]
            calls.append(ToolCall(self._calls[answer], name, "function", FunctionCall(*function)))
            self._calls[answer] += 1
        # With calls and no text, the content is null. A whole reply may yet get a call until its end.
        is_null = bool(calls) if self.stream else self._calls[answer] > 0 or not last
        content = text or (None if is_null else "")
        return Said(content, None, reasoning or None, calls or None)


def _logprobs(pieces: list[Piece], text: Text) -> ChatLogprobs:
    def fields(token: int, logprob: float) -> tuple[str, float, list[int]]:
        return text.token_text(token), logprob, list(text.token_bytes(token))

    return ChatLogprobs(
        [
            TokenLogprob(
                *fields(piece.token, piece.score.logprob),
                [Alternative(*fields(*each)) for each in piece.score.top],
            )
            for piece in pieces
            if piece.score and piece.token is not None
        ]
    )


ROUTE = DialectRoute(
    "/v1/chat/completions", "Answer a chat", Chat, ChatRequest, Reply[ChatChoice], "chatcmpl-", {"messages"}
)
