"""From a chat's messages to its prompt, and what the template says of how the model will answer."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jinja2

from common.errors import UserError
from common.settings import BalancerSettings
from common.tokenizer import TextFiles
from loadbalancer.errors import ApiError, unsupported
from loadbalancer.text.chat import Chat
from loadbalancer.text.formats import END_THINK, THINK, TOOL_FORMATS, ToolFormat
from loadbalancer.text.history import (
    SAMPLE_TOOL,
    Json,
    Spelling,
    result_in_words,
    spelling_for,
    with_tools_listed,
)
from loadbalancer.text.meter import Check, Meter, Stopped, TooMuch
from loadbalancer.text.parser import Thinking
from loadbalancer.text.sandbox import CACHED, compiled, run

MAX_TEMPLATE_BYTES = 1 << 20
END_MARK = "ENDOFTHEFINALMESSAGE"


class Style(NamedTuple):
    """What the operator has chosen in the models' place."""

    template: str | None = None
    tool_format: str = "auto"
    reasoning: str = "auto"

    @classmethod
    def of(cls, settings: BalancerSettings) -> "Style":
        template = _read(Path(settings.chat_template).expanduser()) if settings.chat_template else None
        return cls(template, settings.tool_call_parser, settings.reasoning_parser)


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise ValueError("it is over 1 MiB")
        source = path.read_text("utf-8-sig")
        if "messages" not in source or path.suffix.lower() == ".json":
            raise ValueError("it is not a Jinja template of `messages`")
        compiled(source)
    except (OSError, ValueError, RecursionError, SyntaxError, jinja2.TemplateError) as error:
        raise UserError(f"cannot use {path}: {error}. Give --chat-template a Jinja file, in UTF-8.") from None
    return source


class _Habits:
    """What has been found out by trying one template."""

    wants_parts: bool | None = None  # it takes a content only as a list of parts
    spelling: Spelling | None = None


@functools.lru_cache(2 * CACHED)
def _habits(source: str, with_tools: bool) -> _Habits:
    return _Habits()


class Template:
    def __init__(self, files: TextFiles, style: Style) -> None:
        self._plain = style.template or files.chat_template
        self._for_tools = style.template or files.tool_template or files.chat_template
        self._special_tokens, self._style = files.special_tokens, style

    def _source(self, with_tools: bool) -> str:
        if (source := self._for_tools if with_tools else self._plain) is None:
            raise ApiError(400, "this model has no chat template. Use /v1/completions.", "messages")
        return source

    @property
    def tool_format(self) -> ToolFormat | None:
        if self._style.tool_format != "auto":
            return TOOL_FORMATS[self._style.tool_format]
        source = self._source(with_tools=True)
        known = (each for each in TOOL_FORMATS.values() if any(sign in source for sign in each.signs))
        return next(known, None if "tools" in source else TOOL_FORMATS["hermes"])

    def thinking(self, prompt: str, *, with_tools: bool = False) -> Thinking:
        chosen = self._style.reasoning
        reasons = END_THINK in self._source(with_tools) if chosen == "auto" else chosen == "think"
        if not reasons or prompt.rstrip().endswith(END_THINK):
            return "never"
        return "begun" if prompt.rstrip().endswith(THINK) else "maybe"

    def render(self, chat: Chat, check: Check) -> str:
        """It passes on what `check` raises."""
        messages, tools, variables = (
            chat.messages,
            [tool.listed() for tool in chat.tools] or None,
            _variables(chat),
        )
        rendering = _Rendering(self._source(bool(tools)), self._special_tokens, Meter(check, len(messages)))
        try:
            prompt = rendering.prompt(messages, tools, variables)
            prompt.encode()  # refuses half of a surrogate pair
        except Stopped as stopped:
            if not isinstance(stopped.error, TooMuch):
                raise stopped.error from None
            message = f"the chat template {stopped.error}. Shorten the chat, or mend the template."
            raise ApiError(400, message, "messages") from None
        except Exception as error:  # a template is a program, and can raise anything
            cause = str(error)[:500].encode(errors="replace").decode()
            raise ApiError(400, f"the chat template refused the messages: {cause}", "messages") from None
        return prompt


def _variables(chat: Chat) -> Json:
    for name in ("messages", "tools", "chat_template"):
        if chat.variables.get(name) is not None:
            raise unsupported(f"chat_template_kwargs.{name}")
    if (continues := chat.continue_final_message) and chat.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt exclude each other. Set only one."
        raise ApiError(400, message, "continue_final_message")
    variables: Json = {
        "add_generation_prompt": chat.add_generation_prompt is not False and not continues,
        "continue_final_message": continues,
    }
    if chat.effort:
        variables["reasoning_effort"] = chat.effort
    if (thinking := False if chat.effort == "none" else chat.thinking) is not None:
        variables |= dict.fromkeys(("enable_thinking", "thinking"), thinking)
    return variables | chat.variables


class _Rendering:
    def __init__(self, source: str, special_tokens: dict[str, str], meter: Meter) -> None:
        self._source, self._meter = source, meter
        self._defaults = {"documents": None, "add_generation_prompt": False} | special_tokens

    def prompt(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        if "tools" not in self._source:
            messages, tools = with_tools_listed(messages, tools), None
        habits = _habits(self._source, bool(tools))
        samples = [SAMPLE_TOOL] if tools else None
        if habits.wants_parts is None:
            question = [{"role": "user", "content": "What is it?"}]
            plain, in_parts = (self._tried(each, samples) or "" for each in (question, _in_parts(question)))
            habits.wants_parts = "What is it?" in in_parts and "What is it?" not in plain
        shaped = _in_parts if habits.wants_parts else list
        spelling = Spelling(in_words=True)
        if "tool_call" not in self._source:
            messages = list(map(result_in_words, messages))
        elif any(message.get("tool_calls") for message in messages):
            habits.spelling = habits.spelling or spelling_for(lambda chat: self._tried(shaped(chat), samples))
            spelling = habits.spelling

        def spelt(spelling: Spelling) -> str:
            return self._continued(spelling.spell(messages), shaped, variables | {"tools": tools})

        # The sample may have missed the branch that this chat takes.
        if spelling.null:
            with contextlib.suppress(Exception):
                return spelt(spelling)
        if spelling.objects and not spelling.in_words:
            with contextlib.suppress(TypeError):
                return spelt(spelling._replace(null=False))
        return spelt(spelling._replace(null=False, objects=False))

    def _tried(self, messages: list[Json], tools: list[Json] | None) -> str | None:
        with contextlib.suppress(Exception):
            return self._run(messages, {"tools": tools, "add_generation_prompt": True})
        return None

    def _continued(
        self, messages: list[Json], shaped: Callable[[list[Json]], list[Json]], variables: Json
    ) -> str:
        """With `continue_final_message`, the prompt ends where that message's text does."""
        if not (chosen := variables.get("continue_final_message")):
            return self._run(shaped(messages), variables)
        field = chosen if isinstance(chosen, str) else "content"
        last = messages[-1] | {field: (messages[-1][field] or "") + END_MARK + " "}
        before, mark, after = self._run(shaped([*messages[:-1], last]), variables).rpartition(END_MARK)
        if not mark or (messages[-1][field] or "").strip() not in before:
            raise ValueError(
                "it leaves out some of the last one, so continue_final_message cannot go on from it"
            )
        return before if after.startswith(" ") else before.rstrip()  # as the template would have trimmed it

    def _run(self, messages: list[Json], variables: Json) -> str:
        # Some templates read the reasoning under this name.
        messages = [
            each | {"thinking": each["reasoning_content"]} if "reasoning_content" in each else each
            for each in messages
        ]
        return run(self._source, self._defaults | variables | {"messages": messages}, self._meter)


def _in_parts(messages: list[Json]) -> list[Json]:
    return [each | {"content": [{"type": "text", "text": each["content"] or ""}]} for each in messages]
