"""POST /v1/chat/completions."""

import secrets
from collections import Counter, defaultdict
from functools import partial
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
from loadbalancer.text.constraints import Constraint, grammar_for
from loadbalancer.text.formats import END_THINK, FORCED, THINK
from loadbalancer.text.parser import Beside, Parser
from loadbalancer.text.template import Template
from loadbalancer.text.tokenizer import Text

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

    def constraints(self) -> list[Constraint]:
        if self.tool_choice == "none":
            return super().constraints()
        if self.tool_choice == "auto":
            return self._calls_or(super().constraints())
        schemas = {tool.function.name: tool.function.parameters for tool in self.tools}
        if isinstance(self.tool_choice, Tool):
            schemas = {name: each for name, each in schemas.items() if name == self.tool_choice.function.name}
        if not schemas:
            raise ApiError(
                400, "tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice"
            )
        several = self.parallel_tool_calls and self.tool_choice == "required"
        # A response_format is for the answer that comes after the calls.
        return [Constraint("tools", "calls" if several else "call", schemas)]

    def _calls_or(self, answers: list[Constraint]) -> list[Constraint]:
        """One grammar for a call or an answer, if a schema binds either. It lacks only the model's format."""
        strict = {tool.function.name: tool.function.parameters for tool in self.tools if tool.function.strict}
        if not (self.tools and (strict or answers)) or [each.kind for each in answers] not in ([], ["json"]):
            return answers
        value = {
            "tools": {tool.function.name: None for tool in self.tools} | strict,
            "strict": list(strict),
            "several": self.parallel_tool_calls,
            "answer": answers[0].value if answers else None,
        }
        param = " or ".join(["tools"] * bool(strict) + [each.param for each in answers])
        return [Constraint(param, "auto", value)]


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
        self._parsers: defaultdict[Answer, Parser] | None = None  # None if all of an answer is content
        self._calls = Counter[Answer]()

    def orders(self, served: Served) -> list[Order]:
        request, template = self.request, Template(served.text.files, served.style)
        prompt, constraints = request.rendered(template, served.budget.check), request.constraints()
        tokens = served.tokens(prompt, "messages", add_special_tokens=request.add_special_tokens)
        continues = request.continue_final_message
        thinking = "never" if continues else template.thinking(prompt, with_tools=bool(request.tools))
        mixed = bool(constraints) and constraints[0].kind == "auto"
        tools = None if request.tool_choice in ("auto", "none") else FORCED
        beside: Beside | None = None
        if request.tools and request.tool_choice == "auto" and (mixed or not constraints):
            if (tools := template.tool_format) is None:
                message = "this model's tool format is not known. Start the server with --tool-call-parser."
                raise ApiError(400, message, "tools")
            if mixed:
                ids = served.text.special_ids(sorted(tools.tokens))
                value = constraints[0].value | {"tool_format": tools.name, "markers": ids}
                constraints = [constraints[0]._replace(value=value)]
                beside = "text" if value["answer"] is None else "json"
        grammar = grammar_for(constraints, served.text, served.budget, thinking)
        separate = request.separate_reasoning or tools is FORCED
        # No grammar binds a thought, so a call in one must not be taken for a call.
        thinking = thinking if separate or mixed else "never"
        if tools or thinking != "never":
            names = {tool.function.name for tool in request.tools}
            self._parsers = defaultdict(partial(Parser, thinking, tools, names, beside, separate=separate))
        markers = frozenset([THINK, END_THINK, *(tools.tokens if tools else ())])
        top = request.top_logprobs if request.logprobs else None
        return [Order(tokens, request, grammar, top, continues=continues, markers=markers, alias=request.rid)]

    def delta(self, answer: Answer, pieces: list[Piece], served: Served) -> ChatChoice:
        finish: Finish | None = pieces[-1].finish
        said = self._said(answer, "".join(piece.text for piece in pieces), last=finish is not None)
        # The role comes with the first token, so that clients time that and not an empty chunk.
        said.role = "assistant" if pieces[0].place == 0 else None
        finish = "tool_calls" if finish == "stop" and self._calls[answer] else finish
        logprobs = _logprobs(pieces, served.text) if self.request.logprobs else None
        message, delta = (UNSET, said) if self.stream else (said, UNSET)
        return ChatChoice(answer.index, logprobs, finish, message, delta, self.token_ids(pieces))

    def _said(self, answer: Answer, text: str, *, last: bool) -> Said:
        if self._parsers is None:
            return Said(text)
        texts: dict[str, list[str]] = {"content": [], "reasoning": []}
        calls = []
        for part in self._parsers[answer].push(text, last=last):
            if part.kind != "call":
                texts[part.kind].append(part.text)
            elif self.request.parallel_tool_calls or not self._calls[answer]:
                # Mistral's templates take no id but nine letters or digits.
                name, function = secrets.token_hex(5)[:9], FunctionCall(part.name, part.text)
                calls.append(ToolCall(self._calls[answer], name, "function", function))
                self._calls[answer] += 1
        # With calls and no text, the content is null. A whole reply may yet get a call until its end.
        is_null = bool(calls) if self.stream else self._calls[answer] > 0 or not last
        content = "".join(texts["content"]) or (None if is_null else "")
        return Said(content, None, "".join(texts["reasoning"]) or None, calls or None)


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
    "/v1/chat/completions", "Answer a chat", Chat, ChatRequest, Reply[ChatChoice], "chatcmpl", {"messages"}
)
