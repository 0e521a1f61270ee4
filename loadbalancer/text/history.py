"""Spells a chat's past calls as its template takes them, and mends a chat that it refuses.

A turn is changed alike in every later request, so that they all hit the cache.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from loadbalancer.text.formats import Calls
from loadbalancer.text.schemas import types_of

Json = dict[str, Any]


class Spelling(NamedTuple):
    null: bool = False  # a null content beside calls stays null, and is otherwise empty
    objects: bool = True  # arguments are an object, and otherwise the string that clients send
    text_apart: bool = False  # a turn's text and its calls are two turns
    calls_apart: bool = False  # each call is a turn, with its result after it
    one_text: bool = False  # beside calls, a turn has content or reasoning but not both
    ids: Literal["any", "short", "named"] = "any"  # nine letters or digits, or what stands for the name

    def spell(self, messages: list[Json]) -> list[Json]:
        spelt = []
        messages = messages if self.ids == "any" else list(_with_ids(messages, self.ids))
        for message in _one_call_each(messages) if self.calls_apart else messages:
            content, calls = message.get("content"), message.get("tool_calls")
            if not calls:
                spelt.append(message | {"content": content or ""})
                continue
            if self.one_text and content and (thought := message.get("reasoning_content")):
                message, content = message | {"reasoning_content": f"{thought}\n{content}"}, None
            if self.text_apart and content:
                spelt.append(_without_calls(message))
                message = {"role": message["role"]}
            content = None if self.text_apart else content if self.null else content or ""
            calls = list(map(_with_object, calls)) if self.objects else calls
            spelt.append(message | {"content": content, "tool_calls": calls})
        return spelt


def _without_calls(message: Json) -> Json:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _with_ids(messages: list[Json], kind: str) -> Iterator[Json]:
    def short(given: str) -> str:
        fits = re.fullmatch("[a-zA-Z0-9]{9}", given)
        return given if fits else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    named: dict[str, str] = {}
    count = 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls") or ():
            given, name = call.get("id", ""), call["function"]["name"]
            named[given] = given if f"{name}:" in given else f"functions.{name}:{count}"
            calls.append(call | {"id": short(given) if kind == "short" else named[given]})
            count += 1
        if message["role"] == "tool":
            given = message.get("tool_call_id") or ""
            message = message | {"tool_call_id": short(given) if kind == "short" else named.get(given, given)}
        yield message | {"tool_calls": calls} if calls else message


def _with_object(call: Json) -> Json:
    with contextlib.suppress(ValueError):
        arguments = json.loads(call["function"]["arguments"] or "{}")
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls") or ()) < 2:
            yield message
            continue
        results: dict[str | None, list[Json]] = {}
        while at < len(messages) and messages[at]["role"] == "tool":
            results.setdefault(messages[at].get("tool_call_id"), []).append(messages[at])
            at += 1
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": message["role"]}
            if own := results.get(call.get("id")):
                yield own.pop(0)
        for others in results.values():
            yield from others


# For a template that would drop tools, calls or results without a word.


def with_tools_listed(messages: list[Json], tools: list[Json], calls: Calls) -> list[Json]:
    listing = "".join(f"{json.dumps(tool['function'], ensure_ascii=False)}\n" for tool in tools)
    example = calls.written([("tool_name", {"argument_name": "value"})]).strip()
    note = f"You can use these tools:\n{listing}To use one, write:\n{example}"
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content'] or ''}\n\n{note}".lstrip()}, *messages[1:]]


def result_in_words(message: Json) -> Json:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>{message['content'] or ''}</tool_response>"}


def calls_in_words(message: Json, calls: Calls) -> Json:
    if not message.get("tool_calls"):
        return message
    functions = (_with_object(call)["function"] for call in message["tool_calls"])
    written = calls.written((each["name"], each["arguments"]) for each in functions)
    return _without_calls(message) | {"content": (message.get("content") or "") + written}


# For a template that refuses an agent's chat.


def mendings(messages: list[Json]) -> Iterator[list[Json]]:
    """The chat as it is, and then with more and more changed."""
    yield messages
    for mend in (in_turns, partial(in_turns, after_results=True), _with_names_and_objects):
        if (mended := mend(messages)) != messages:
            yield (messages := mended)


def in_turns(messages: list[Json], *, has_system: bool = True, after_results: bool = False) -> list[Json]:
    """Only the first message is the system's, and no speaker has two in a row.

    With `after_results`, what the user says straight after a result becomes part of it.
    """
    runs: list[list[Json]] = []
    for message in messages:
        before = runs[-1][-1] if runs else {"role": "system"}
        if message["role"] == "system" and not (has_system and before["role"] == "system"):
            message = message | {"role": "user"}
        if after_results and (before["role"], message["role"]) == ("tool", "user"):
            runs[-1].append(before | {"content": message["content"]})
        elif runs and before["role"] == message["role"] != "tool" and not before.get("tool_calls"):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] if len(run) == 1 else _joined(run) for run in runs]


def _joined(run: list[Json]) -> Json:
    joined = {key: value for message in run for key, value in message.items()}
    return joined | {"content": "\n\n".join(filter(None, (message.get("content") for message in run)))}


def _with_names_and_objects(messages: list[Json]) -> list[Json]:
    """Results get their tools' names, and arguments that a model botched become an object."""
    names: dict[str | None, str] = {}

    def whole(call: Json) -> Json:
        function = _with_object(call)["function"]
        names[call.get("id")] = function["name"]
        if isinstance(function["arguments"], dict):
            return call
        arguments = json.dumps({"unparsed": call["function"]["arguments"]}, ensure_ascii=False)
        return call | {"function": function | {"arguments": arguments}}

    def mended(message: Json) -> Json:
        if message["role"] == "tool":
            return {"name": names.get(message.get("tool_call_id"), "")} | message
        calls = message.get("tool_calls")
        return message | {"tool_calls": list(map(whole, calls))} if calls else message

    return list(map(mended, messages))


def fully_described(tool: Json) -> Json:
    """With what some templates take for granted, such as descriptions and one type for each value."""
    parameters = {"type": "object", "properties": {}, "required": []} | tool["function"].get("parameters", {})

    def described(given: Any) -> Json:
        schema: Json = {"description": ""} | (given if isinstance(given, dict) else {})
        if not isinstance(schema.get("type"), str) or schema["type"] == "null":
            schema["type"] = max(types_of(schema, parameters) - {"null"}, default="string")
        if schema["type"] == "array":
            schema["items"] = described(schema.get("items"))
        return schema

    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {key: described(each) for key, each in properties.items()}
    return tool | {"function": {"description": ""} | tool["function"] | {"parameters": parameters}}
