"""The model's turn in a chat: its prompt, the grammar that binds it, and the parser that reads it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from loadbalancer.budget import Budget
from loadbalancer.errors import ApiError
from loadbalancer.text.chat import Chat, Tool
from loadbalancer.text.compiler import Grammar
from loadbalancer.text.constraints import Constraint, grammar_for
from loadbalancer.text.detokenizer import StopStrings
from loadbalancer.text.formats import END_THINK, FORCED, THINK, TOOL_FORMATS
from loadbalancer.text.meter import Check
from loadbalancer.text.parser import Beside, Parser, Part
from loadbalancer.text.template import Style, Template
from loadbalancer.text.tokenizer import Text


class Turn(NamedTuple):
    prompt: str
    grammar: Grammar
    markers: frozenset[str]  # the special tokens that the parser must see
    parser: Callable[[StopStrings], Parser]


def turn_for(chat: Chat, constraints: list[Constraint], text: Text, style: Style, budget: Budget) -> Turn:
    """`constraints` are those on an answer that is not a call."""
    template, callable_tools = Template(text.files, style), chat.callable_tools
    prompt = template.render(chat, budget.check)
    thinking = (
        "never" if chat.continue_final_message else template.thinking(prompt, with_tools=bool(chat.tools))
    )
    tools, mixed = None, False
    beside: Beside | None = None
    if chat.tool_choice == "required":
        if not callable_tools:
            raise ApiError(
                400, "tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice"
            )
        schemas = {tool.name: tool.parameters for tool in callable_tools}
        tools, constraints = (
            FORCED,
            [Constraint("tools", "calls" if chat.parallel_calls else "call", schemas)],
        )
    elif callable_tools and [each.kind for each in constraints] in ([], ["json"]):
        if (tools := template.tool_format) is None:
            message = "this model's tool format is not known. Start the server with --tool-call-parser."
            raise ApiError(400, message, "tools")
        if mixed := chat.may_need_grammar or bool(constraints):
            strict = {tool.name: tool.parameters for tool in callable_tools if tool.strict}
            value = {
                "tools": {tool.name: None for tool in callable_tools} | strict,
                "strict": list(strict),
                "several": chat.parallel_calls,
                "answer": constraints[0].value if constraints else None,
                "tool_format": tools.name,
                "markers": text.special_ids(sorted(tools.tokens)),
            }
            param = " or ".join(["tools"] * chat.may_need_grammar + [each.param for each in constraints])
            beside, constraints = "json" if constraints else "text", [Constraint(param, "auto", value)]
    grammar = grammar_for(constraints, text, budget, thinking)
    separate = chat.separate_reasoning or tools is FORCED
    thinking = thinking if separate or mixed else "never"
    names = {tool.name for tool in chat.tools}
    parser = partial(Parser, thinking, tools, names, beside, separate, chat.parallel_calls)
    return Turn(prompt, grammar, frozenset([THINK, END_THINK, *(tools.tokens if tools else ())]), parser)


def parse_calls(
    said: str, tools: Sequence[Tool], parser_name: str | None, text: Text, style: Style, check: Check
) -> list[Part]:
    if parser_name not in (None, "auto", *TOOL_FORMATS):
        raise ApiError(400, f"tool_call_parser must be one of {', '.join(TOOL_FORMATS)}", "tool_call_parser")
    found = Template(text.files, style._replace(tool_format=parser_name or style.tool_format)).tool_format
    return Parser("never", found, {tool.name for tool in tools}).push(said, last=True)


def split_reasoning(said: str, parser_name: str | None, text: Text, style: Style, check: Check) -> list[Part]:
    return Parser("maybe", None).push(said, last=True)
