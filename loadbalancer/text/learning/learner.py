"""Reads a model's format off its template, by rendering turns whose every name and value is a probe."""

import json
import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from msgspec.structs import replace

from loadbalancer.text.formats import (
    ID,
    INDEX,
    KEY,
    MARKER,
    NAME,
    TYPE,
    Calls,
    Format,
    Pairs,
    Wrap,
    atoms,
    shared_end,
    shared_start,
)
from loadbalancer.text.parser import Parser, Start, whole
from loadbalancer.text.reading.calls import Expected

Json = dict[str, Any]
Call = tuple[str, Json]
# Renders a turn with these calls, this content and this reasoning. None if the template raises.
Write = Callable[[list[Call], str | None, str | None], str | None]

CONTENT, REASONING = "Zqcontent", "Zqreasoning"
NAMES, KEYS, VALUES = ("zqnamea", "zqnameb"), ("zqkeya", "zqkeyb"), ("zqvaluea", "zqvalueb")
IDS, NUMBERS = ("zqidaaaaa", "zqidbbbbb"), (73519, 82467)
CALLS: list[Call] = [(name, {key: value}) for name, key, value in zip(NAMES, KEYS, VALUES, strict=True)]
# Null is left out, since many templates write it just as they would some string.
TRIAL: Json = {
    "zqtext": 'if a<b && c: say("it\'s 100%")\n\tC:\\new',
    "zqdigits": "7",
    "zqflag": False,
    "zqrows": [1.5, "b c", {"zqinner": [True]}],
}
MAX_TEXT = 200  # characters between two probes
_COUNTER = re.compile(r"(?<![0-9A-Za-z])[012](?![0-9A-Za-z])")
_THOUGHT_CLOSER = re.compile(r"</[\w:|]*(?:think|thought|reason)[\w:|]*>|\[/(?:THINK|THOUGHT)\w*\]")


class _Unlike(Exception):
    """The template's text is not of the shape that was looked for."""


def learn(write: Write, generation_prompt: str, source: str) -> Format:
    """`write` and `generation_prompt` give what follows the question."""
    as_it_is, write = write, _name_first(_unquoted(write))
    plain_head, _, plain_tail = (write([], CONTENT, None) or "").partition(CONTENT)
    thought = _thought(write, generation_prompt) or mentioned_thought(source)

    def own(head: str, other_head: str) -> str:
        """The part of a turn's head that the model writes, and that is no thought."""
        is_prompted = head.startswith(generation_prompt)
        head = head.removeprefix(generation_prompt if is_prompted else shared_start(head, other_head))
        return head.rpartition(thought[1].strip())[2] if thought else head

    calls_head = (write(CALLS[:1], None, None) or plain_head).partition(NAMES[0])[0]
    opener, ends = own(plain_head, calls_head).lstrip(), list(MARKER.finditer(plain_tail))[:2]
    form = Format(
        thought=thought,
        answer_openers=(opener,) if 0 < len(opener) < MAX_TEXT else (),
        answer_closer=_answer_closer(plain_tail, generation_prompt),
        turn_closers=tuple(end[0] for end in ends),
    )
    try:
        calls = _calls(write, plain_tail)
    except _Unlike:
        return form
    opener = own(calls.opener, plain_head)
    spellings = tuple(filter(_reads_back, _spellings(write, replace(calls, opener=opener), form)))
    trial = (as_it_is([(NAMES[0], TRIAL)], None, None) or "")[len(calls.opener) - len(opener) :]
    return replace(form, calls=spellings) if _reads_trial(spellings, trial) else form


def _split(text: str | None, *probes: object) -> list[str]:
    """The texts before, between and after the probes."""
    pieces = []
    for probe in probes:
        before, found, text = (text or "").partition(str(probe))
        if not found:
            raise _Unlike
        pieces.append(before)
    return [*pieces, text or ""]


def _thought(write: Write, generation_prompt: str) -> Wrap | None:
    heads, closers = [], []
    for text, probe in (
        (write([], CONTENT, REASONING), CONTENT),
        (write(CALLS[:1], None, REASONING), NAMES[0]),
    ):
        head, thinks, rest = (text or "").partition(REASONING)
        if thinks and probe in rest:
            heads.append(head)
            closers.append(rest.partition(probe)[0])
    if not heads:
        return None
    closer = shared_start(closers[0], closers[1]) if len(closers) > 1 else ""
    if not closer.strip():
        marker = MARKER.search(closers[0])
        closer = closers[0][: marker.end()] if marker else closers[0]
    head = heads[0]
    opener = head.removeprefix(shared_start(head, generation_prompt))
    if not opener.strip() and generation_prompt.startswith(head):  # only the prompt may have it
        opener = generation_prompt[len(head) :].partition(closer.strip() or "\0")[0]
    if not 0 < len(opener.strip()) < MAX_TEXT:
        # The shortest end of the head that marks nothing else.
        ends = [head[marker.start() :] for marker in MARKER.finditer(head)][::-1] or [head]
        opener = next((each for each in ends if each.strip() not in closer), ends[0])
    if not (opener.strip() and 0 < len(closer.strip()) < MAX_TEXT):
        return None
    # Thoughts, answers and calls may all start alike.
    for start in reversed(list(accumulate(atoms(opener)))):
        if start.strip() and closer.endswith(start) and closer != start:
            return opener, closer.removesuffix(start)
    return opener, closer


def _answer_closer(tail: str, generation_prompt: str) -> str:
    """What follows an answer before its turn ends. The question's turn ends so too."""
    markers = list(MARKER.finditer(tail))
    if len(markers) < 2:
        return ""
    end = max(markers, key=lambda marker: len(shared_start(tail[marker.start() :], generation_prompt)))
    return tail[: max(markers[0].end(), end.start())].rstrip()


def mentioned_thought(source: str) -> Wrap | None:
    """Many templates never write a thought, but cut one out of a past answer or ask for one."""
    found = [each[0] for each in _THOUGHT_CLOSER.finditer(source)]
    closer = max(found, key=found.count, default=None)
    return (closer.replace("/", ""), f"\n{closer}") if closer else None


def _calls(write: Write, plain_tail: str) -> Calls:
    """Its opener is the turn's whole head."""
    several = all(name in (write(CALLS, None, None) or "") for name in NAMES)
    text = write(CALLS[: 1 + several], None, None) or ""
    spans = [
        re.search(rf"""\{{\s*["']{key}["']\s*:\s*["']{VALUES[at]}["']\s*\}}""", text)
        for at, key in enumerate(KEYS)
    ]
    pairs = None
    if spans[0]:
        for span in filter(None, spans):
            text = text.replace(span[0], "\0")
    else:
        pairs = _pairs(write)
        text = write([(name, {}) for name in NAMES[: 1 + several]], None, None) or ""
        middle = re.sub(r"«\w+»", r"\\w+", re.escape(_holed(_pair_frame(write)[0])))
        for name in NAMES:
            text = re.sub(name + middle, lambda found: found[0] + "\0", text, count=1)
    pieces = _split(text, *(probe for name in NAMES[: 1 + several] for probe in (name, "\0")))
    closer = pieces[-1].removesuffix(shared_end(pieces[-1], plain_tail))
    if (end := MARKER.search(plain_tail)) and not (several and end[0] in pieces[2]):
        closer = closer.partition(end[0])[0]
    between = _holed(pieces[2]) if several else None
    return Calls(pieces[0], _holed(pieces[1]), between, _holed(closer).rstrip(), pairs)


def _name_first(write: Write) -> Write:
    """A template may write an object's members in the other order. The parser takes either."""
    pattern = re.compile(rf'("\w+":\s*\{{[^{{}}]*\}})(,\s*)("\w+":\s*"(?:{"|".join(NAMES)})")')
    return lambda *turn: (text := write(*turn)) and pattern.sub(r"\3\2\1", text)


def _unquoted(write: Write) -> Write:
    """A template may write the arguments as a string of JSON. The parser takes that too."""
    pattern = re.compile(r'"(\{\s*\\"[^{}]*\})"')
    return lambda *turn: (text := write(*turn)) and pattern.sub(lambda it: it[1].replace('\\"', '"'), text)


def _holed(text: str) -> str:
    for probes, hole in ((IDS, ID), (NAMES, NAME), (KEYS, KEY)):
        text = re.sub("|".join(probes), hole, text)
    return _COUNTER.sub(INDEX, text)


def _one(write: Write, arguments: Json) -> str:
    """A call's text after its name."""
    return _split(write([(NAMES[0], arguments)], None, None), NAMES[0])[1]


def _pair_frame(write: Write) -> tuple[str, str]:
    """What stands before and after the arguments, even if there are none."""
    empty, before = _one(write, {}), _split(_one(write, CALLS[0][1]), KEYS[0])[0]
    middle = shared_start(before, empty)
    # The first key's tag and the call's closing tag may start alike.
    middle = re.sub(r"<[^<>]*$", "", middle) if "<" in before[len(middle) - 1 :] else middle
    return middle, empty[len(middle) :]


def _pairs(write: Write) -> Pairs:
    middle, tail = _pair_frame(write)

    def around(values: tuple[object, object]) -> tuple[str, str, str, str, str]:
        text = _one(write, dict(zip(KEYS, values, strict=True)))
        first, before, rest = _split(text, KEYS[0], values[0])
        more, _, last = _split(rest, KEYS[1], values[1])
        more, last = _holed(more), _holed(last.removesuffix(shared_end(last, tail)))
        after = shared_start(more, last).rstrip()
        return _holed(first[len(middle) :]), before, after, more[len(after) :], last[len(after) :]

    _, text_before, text_after, _, _ = around(VALUES)
    first, before, after, more, last = around(NUMBERS)
    assign = shared_start(text_before, before).rstrip()
    text: Wrap = text_before[len(assign) :], text_after
    other = before[len(assign) :], after
    if text != other:  # the word that tells them apart may name each type
        other = re.sub(r"\b(?:number|integer)\b", TYPE, other[0]), after

    def written(value: object) -> str:
        return _split(_one(write, {KEYS[0]: value}), KEYS[0] + assign)[1]

    awkward = "a\"b\\c\nd'e"
    is_raw = written(awkward).startswith(text[0] + awkward)
    guard = None
    if text == other and not is_raw and text[1] and awkward in written(awkward):
        opened, closed = _split(written(awkward).removeprefix(text[0]), awkward, text[1])[:2]
        guard, is_raw = (opened, closed), True
    if not (assign and (text[1] or not is_raw)):
        raise _Unlike
    nested = is_raw and text != other and written([awkward]).startswith(f"[{awkward.join(text)}]")
    true, false, null = (
        re.match(rf"(?:{re.escape(other[0])})?(\w*)", written(each)) for each in (True, False, None)
    )
    words = tuple(
        found[1] if found and found[1] in (str(value), json.dumps(value)) else json.dumps(value)
        for found, value in ((true, True), (false, False), (null, None))
    )
    return Pairs(
        first,
        assign,
        more,
        last,
        text if is_raw else None,
        other,
        nested,
        (words[0], words[1], words[2]),
        guard,
    )


def _spellings(write: Write, calls: Calls, form: Format) -> list[Calls]:
    """Calls may open otherwise after some text than at the start of an answer."""
    calls = replace(calls, opener=_holed(calls.opener))
    first = replace(calls, anywhere=not calls.bare)
    _, has_content, rest = (write(CALLS[:1], CONTENT, None) or "").partition(CONTENT)
    opener, has_call, _ = rest.partition(NAMES[0])
    later = replace(calls, opener=_holed(opener.removeprefix(form.answer_closer)))
    if not (has_content and has_call and later.opener.strip()):
        return [first]
    if later.unspaced == first.unspaced:
        return [later]
    return [first] if any(end in later.opener for end in form.turn_closers) else [first, later]


def _reads_back(calls: Calls) -> bool:
    if any(len(text) > MAX_TEXT for text in Format((calls,)).texts()):
        return False
    made: list[Call] = [(NAMES[0], {KEYS[0]: VALUES[0], KEYS[1]: VALUES[1]}), (NAMES[1], {})]
    parser = Parser(Format((calls,)), Start(), Expected(dict.fromkeys(NAMES)))
    found = whole(parser.push(calls.written(made), last=True))
    return found == ("", "", [(name, json.dumps(arguments)) for name, arguments in made])


def _reads_trial(spellings: tuple[Calls, ...], text: str) -> bool:
    """The probes are plain words. A template may escape, indent or nest other values in a way of its own."""
    schema = {"properties": {key: {"type": type(value).__name__} for key, value in TRIAL.items()}}
    parser = Parser(Format(spellings), Start(), Expected({NAMES[0]: schema}))
    calls = whole(parser.push(text, last=True)).calls
    try:
        return [(name, json.loads(arguments)) for name, arguments in calls] == [(NAMES[0], TRIAL)]
    except ValueError:
        return False
