"""POST /parse_function_call and /separate_reasoning, in SGLang's shapes."""

from argparse import ArgumentTypeError

from fastapi import Request, Response
from msgspec import Struct
from pydantic import Field

from common.flags import OneOf
from common.settings import REASONING_PARSERS, TOOL_PARSERS
from loadbalancer.errors import ApiError
from loadbalancer.http.dialects.messages import Tool
from loadbalancer.http.frontend import Frontend
from loadbalancer.http.generation.answers import Served
from loadbalancer.http.generation.written import Written
from loadbalancer.http.tokens import Errand, ErrandRequest
from loadbalancer.text.parser import whole
from loadbalancer.text.turn import parse_calls, split_reasoning

MAX_CHARACTERS = 4 << 20
ALWAYS_THINKING = ("deepseek-r1", "deepseek_r1", "qwen3-thinking", "minimax", "step3", "step3p5")


class ParsedCall(Struct):
    tool_index: int  # in the request's tools, or -1
    name: str
    parameters: str


class ParsedCalls(Struct):
    normal_text: str
    calls: list[ParsedCall]


class CallsRequest(ErrandRequest):
    text: str = Field(max_length=MAX_CHARACTERS)
    tools: list[Tool] = Field([], max_length=512, fail_fast=True)
    tool_call_parser: str | None = None

    def write(self, reply: Written, served: Served) -> None:
        name = _chosen(TOOL_PARSERS, self.tool_call_parser, "tool_call_parser") or served.style.tool_format
        tools, style = [tool.declared() for tool in self.tools], served.style._replace(tool_format=name)
        _, text, calls = whole(parse_calls(self.text, tools, served.text, style, served.budget.check))
        places = {tool.name: at for at, tool in enumerate(tools)}
        reply.grow(ParsedCalls(text, [ParsedCall(places.get(call[0], -1), *call) for call in calls]))


class Separated(Struct):
    reasoning_text: str
    text: str


class ReasoningRequest(ErrandRequest):
    lacking = {"return_blocks": [False]}

    text: str = Field(max_length=MAX_CHARACTERS)
    reasoning_parser: str | None = None

    def write(self, reply: Written, served: Served) -> None:
        name = _chosen(REASONING_PARSERS, self.reasoning_parser, "reasoning_parser") or served.style.reasoning
        style, begun = (
            served.style._replace(reasoning=name),
            (self.reasoning_parser or "").lower() in ALWAYS_THINKING,
        )
        reply.grow(
            Separated(
                *whole(split_reasoning(self.text, served.text, style, served.budget.check, begun=begun))[:2]
            )
        )


def _chosen(parsers: OneOf, name: str | None, param: str) -> str | None:
    try:
        return name and parsers(name[:100])
    except ArgumentTypeError as error:
        raise ApiError(400, f"{param}: {error}. Leave it out for the model's own.", param) from None


async def parse_function_call(frontend: Frontend, http: Request) -> Response:
    return Errand(frontend, http, CallsRequest)


async def separate_reasoning(frontend: Frontend, http: Request) -> Response:
    return Errand(frontend, http, ReasoningRequest)
