"""Spells a chat's past calls as its template takes them.

Templates disagree: one writes a call only beside a null content, the next prints that null, and a third
writes only a turn's first call. None of them says so, so each is tried on a small chat.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Json = dict[str, Any]
Render = Callable[[list[Json]], str | None]  # None if the template raises


class Spelling(NamedTuple):
    null: bool = False  # a null content beside calls stays null, and is otherwise empty
    objects: bool = True  # arguments are an object, and otherwise the string that clients send
    text_apart: bool = False  # a turn's text and its calls are two turns
    calls_apart: bool = False  # each call is a turn, with its result after it
    in_words: bool = False  # calls are written into the content

    def spell(self, messages: list[Json]) -> list[Json]:
        spelt = []
        for message in _one_call_each(messages) if self.calls_apart else messages:
            content, calls = message.get("content"), message.get("tool_calls")
            if not calls:
                spelt.append(message | {"content": content or ""})
            elif self.in_words:
                spelt.append(_calls_in_words(message))
            else:
                if self.text_apart and content:
                    spelt.append({key: value for key, value in message.items() if key != "tool_calls"})
                    message = {"role": message["role"]}
                content = None if self.text_apart else content if self.null else content or ""
                calls = list(map(_with_object, calls)) if self.objects else calls
                spelt.append(message | {"content": content, "tool_calls": calls})
        return spelt


SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks a word up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
            "required": ["word"],
        },
    },
}


def spelling_for(render: Render) -> Spelling:
    def tried(spelling: Spelling, content: str | None, calls: int = 1) -> str | None:
        return render(spelling.spell(_sample(content, calls)))

    def loses(prompt: str | None, calls: int = 1) -> bool:
        return prompt is not None and any(
            f"word{turn}{at}" not in prompt for turn in "AB" for at in range(calls)
        )

    ran = False
    for objects in (True, False):
        null, empty = (tried(Spelling(null, objects), None) for null in (True, False))
        ran |= null is not None or empty is not None
        prints_null = (
            null and empty and any(null.count(each) > empty.count(each) for each in ("None", "null"))
        )
        takes_null = null is not None and not loses(null) and not prints_null
        if takes_null or (empty is not None and not loses(empty)):
            found = Spelling(takes_null, objects)
            return found._replace(
                text_apart=takes_null and loses(tried(found, "Let me see.")),
                calls_apart=loses(tried(found, None, 2), 2),
            )
    return Spelling(in_words=ran)


def _sample(content: str | None, calls: int) -> list[Json]:
    """Many templates treat the turns after the last question differently, so it has calls on both sides."""

    def exchange(turn: str) -> Iterator[Json]:
        made = [
            {
                "id": f"call{turn}{at:04}",
                "type": "function",
                "function": {"name": "look_up", "arguments": json.dumps({"word": f"word{turn}{at}"})},
            }
            for at in range(calls)
        ]
        yield {"role": "user", "content": "What is it?"}
        yield {"role": "assistant", "content": content, "tool_calls": made}
        yield from ({"role": "tool", "tool_call_id": call["id"], "content": "A bird."} for call in made)

    return [*exchange("A"), {"role": "assistant", "content": "It is a bird."}, *exchange("B")]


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


# For a template that knows nothing of tools. It would drop them without a word.


def with_tools_listed(messages: list[Json], tools: list[Json] | None) -> list[Json]:
    if not tools:
        return messages
    listing = "".join(f"{json.dumps(tool['function'], ensure_ascii=False)}\n" for tool in tools)
    note = f"You can use these tools:\n{listing}"
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    how = 'To use one, write <tool_call>{"name": its name, "arguments": an object}</tool_call>'
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{note}{how}".lstrip()}, *messages[1:]]


def result_in_words(message: Json) -> Json:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}


def _calls_in_words(message: Json) -> Json:
    calls = (_with_object(call)["function"] for call in message["tool_calls"])
    written = (f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in calls)
    return message | {"content": "".join([message.get("content") or "", *written])}
