"""How a template takes a chat.

Templates disagree: one writes a call only beside a null content, the next prints that null, and a third
writes only a turn's first call. None of them says so, so each is tried on small chats.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from loadbalancer.text.formats import Format
from loadbalancer.text.history import Spelling
from loadbalancer.text.learning.learner import IDS, KEYS, NAMES, Call, learn, mentioned_thought

Json = dict[str, Any]
Render = Callable[[list[Json], Json], str | None]  # with these variables. None if the template raises

QUESTION, RULE, RESULT = "Zqquestion", "Zqrule", "Zqresult"
ASKED = [{"role": "user", "content": QUESTION}]
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A word."} for key in KEYS},
    "required": [KEYS[0]],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": _PARAMETERS}}
    for name in NAMES
]


class Habits(NamedTuple):
    wants_parts: bool = False  # it takes a content only as a list of parts
    has_system: bool = True
    lists_tools: tuple[bool, bool] = (False, False)  # without a system message, and with one
    writes_results: bool = False
    spelling: Spelling | None = None  # None if it writes no calls
    format: Format = Format()
    is_guessed: bool = False


def guessed(source: str) -> Habits:
    """For a template that refuses every probe, or takes too long over them."""
    lists, calls = "tools" in source, "tool_call" in source
    form = Format(thought=mentioned_thought(source))
    return Habits(False, True, (lists, lists), calls, Spelling() if calls else None, form, is_guessed=True)


def in_parts(messages: list[Json]) -> list[Json]:
    return [
        each if isinstance(each["content"], list) else each | {"content": [_text(each["content"] or "")]}
        for each in messages
    ]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def habits_of(render: Render, source: str) -> Habits:
    asking = {"tools": None, "add_generation_prompt": True}
    wants_parts = all(
        (QUESTION in (render(chat, asking) or render(chat, asking | {"tools": TOOLS}) or "")) == is_parted
        for chat, is_parted in ((ASKED, False), (in_parts(ASKED), True))
    )

    opening: list[Json] = []

    def tried(messages: list[Json], **variables: Any) -> str | None:
        messages = opening + messages
        return render(in_parts(messages) if wants_parts else messages, asking | {"tools": TOOLS} | variables)

    ruled = tried([{"role": "system", "content": RULE}, *ASKED]) or ""
    if tried(ASKED) is None:
        if not ruled:
            return guessed(source)
        opening.append({"role": "system", "content": RULE})
    lists = NAMES[0] in (tried(ASKED) or ""), NAMES[0] in ruled
    spelling = _spelling(tried)
    answered = [*ASKED, {"role": "assistant", "content": "Wait."}, _result("")]
    results = tried(spelling.spell(_sample(None, 1)) if spelling else answered) or ""
    return Habits(
        wants_parts,
        RULE in ruled,
        lists if RULE in ruled else (lists[0], lists[0]),
        RESULT in results and bool(spelling or any(lists)),
        spelling,
        _format(tried, spelling or Spelling(), source),
    )


def _spelling(render: Callable[[list[Json]], str | None]) -> Spelling | None:
    def tried(spelling: Spelling, content: str | None, calls: int = 1, **more: str) -> str | None:
        return render(spelling.spell(_sample(content, calls, **more)))

    def keeps(prompt: str | None, calls: int = 1) -> bool:
        return all(f"word{turn}{at}" in (prompt or "") for turn in "AB" for at in range(calls))

    for objects in (True, False):
        null, empty = (tried(Spelling(null, objects), None) for null in (True, False))
        prints_null = (
            null and empty and any(null.count(each) > empty.count(each) for each in ("None", "null"))
        )
        takes_null = keeps(null) and not prints_null
        if not (takes_null or keeps(empty)):
            continue
        found, prompt = Spelling(takes_null, objects), (null if takes_null else empty) or ""
        if not keeps(tried(found, None, id_start="call_with_a_long_id_")):
            found = found._replace(ids="short")
        elif "callA0000" in prompt and prompt.count(NAMES[0]) == (render(ASKED) or "").count(NAMES[0]):
            found = found._replace(ids="named")
        found = found._replace(
            text_apart=takes_null and not keeps(tried(found, "Let me see.")),
            calls_apart=not keeps(tried(found, None, 2), 2),
        )
        return found._replace(one_text=not tried(found, "Let me see.", reasoning_content="Hm."))
    return None


def _made(name: str, arguments: Json, call_id: str) -> Json:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def _result(call_id: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": RESULT}


def _sample(content: str | None, calls: int, id_start: str = "call", **more: str) -> list[Json]:
    """Many templates treat the turns after the last question differently, so it has calls on both sides."""

    def exchange(turn: str) -> Iterator[Json]:
        made = [
            _made(NAMES[0], {KEYS[0]: f"word{turn}{at}"}, f"{id_start}{turn}{at:04}") for at in range(calls)
        ]
        yield from ASKED
        yield {"role": "assistant", "content": content, "tool_calls": made, **more}
        yield from (_result(call["id"]) for call in made)

    return [*exchange("A"), {"role": "assistant", "content": "It is a bird."}, *exchange("B")]


def _format(render: Callable[..., str | None], spelling: Spelling, source: str) -> Format:
    spelling = spelling._replace(text_apart=False, calls_apart=False)

    def after_question(turn: list[Json]) -> str | None:
        prompt = render(ASKED + turn, add_generation_prompt=not turn, enable_thinking=True, thinking=True)
        return prompt and prompt.rpartition(QUESTION)[2]

    def write(calls: list[Call], content: str | None, reasoning: str | None) -> str | None:
        turn: Json = {"role": "assistant", "content": content}
        if calls:
            turn["tool_calls"] = [_made(*call, call_id) for call, call_id in zip(calls, IDS, strict=False)]
        [turn] = spelling.spell([turn])
        if not reasoning:
            return after_question([turn])
        text = after_question([turn | dict.fromkeys(("reasoning_content", "reasoning"), reasoning)])
        if reasoning in (text or ""):
            return text
        parts = [{"type": "thinking", "thinking": reasoning}, *([_text(content)] if content else [])]
        text = after_question([turn | {"content": parts}]) or ""
        return None if f'{reasoning}"' in text or f"{reasoning}'" in text else text  # it printed the parts

    return learn(write, after_question([]) or "", source)
