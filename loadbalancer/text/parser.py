"""Divides an answer into reasoning, content and tool calls as it arrives, alike however it is cut."""

import functools
import json
import re
from collections.abc import Container, Generator, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

from loadbalancer.text.detokenizer import StopStrings, partial_start
from loadbalancer.text.formats import ARGUMENT_KEYS, BARE_START, END_THINK, THINK, ToolFormat

MAX_HEAD_CHARACTERS = 256
_SIGNIFICANT = re.compile(r'[{}"\\]')
_BLANK = re.compile(r"\s+")

Thinking = Literal["never", "maybe", "begun"]  # the last if the prompt ends inside a thought
Beside = Literal["text", "json"]  # what an answer may be, other than calls
T = TypeVar("T")
Parsing = Generator[None, None, T]  # it yields to wait for more text


class Part(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments", "end"]
    text: str = ""  # of a call, its name


class Whole(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, str]]  # each one's name and arguments


def whole(parts: Iterable[Part]) -> Whole:
    texts: dict[str, list[str]] = {"reasoning": [], "content": [], "end": []}
    calls: list[tuple[str, list[str]]] = []
    for kind, text in parts:
        if kind == "call":
            texts["arguments"] = []
            calls.append((text, texts["arguments"]))
        else:
            texts[kind].append(text)
    joined = [(name, "".join(pieces)) for name, pieces in calls]
    return Whole("".join(texts["reasoning"]), "".join(texts["content"]), joined)


class Parser:
    """A call is given out only once it is whole and names a tool. All else is content, so none is lost.

    No character is read more than a fixed number of times.
    """

    def __init__(
        self,
        thinking: Thinking,
        tools: ToolFormat | None,
        names: Container[str] = (),
        beside: Beside | None = None,
        separate: bool = True,
        several: bool = True,
        stops: StopStrings | None = None,
    ) -> None:
        """Under a grammar of calls `beside` something, only what that grammar binds is taken for a call.

        A thought that is not `separate` is content, with its markers.
        """
        self._tools, self._names, self._beside, self._separate = tools, names, beside, separate
        self._text, self._at, self._ended = "", 0, False
        self._several, self._stops = several, stops or StopStrings([])
        self.calls = self.reasoning_tokens = 0
        self._blanks: list[str] = []  # looked past, and not yet taken
        self._parts: list[Part] = []
        self._reading = self._answer(thinking)

    def push(self, text: str, *, last: bool = False, stoppable: bool = True) -> list[Part]:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last
        next(self._reading, None)
        parts, self._parts = self._parts, []
        self.reasoning_tokens += any(part.kind == "reasoning" for part in parts)
        if stoppable:
            parts = [
                Part(kind, self._stops.push(said) if kind == "content" else said) for kind, said in parts
            ]
        parts.append(Part("content", self._stops.flush() if last else ""))
        return [part for part in parts if part.text or part.kind == "end"]

    def _answer(self, thinking: Thinking) -> Parsing[None]:
        if thinking != "never" and ((yield from self._peek(THINK)) is not None or thinking == "begun"):
            yield from self._thought()
        if tools := self._tools:
            if (yield from self._peek(*tools.bare)) is not None:
                calling = yield from self._calls(tools, bare=True)
            else:
                calling = self._beside == "json" and (yield from self._peek(*tools.openers)) is not None
            # A string in a JSON answer may quote an opener.
            while (calling or self._beside != "json") and (yield from self._until("content", tools.openers)):
                yield from self._calls(tools)
        yield from self._until("content", ())

    def _thought(self) -> Parsing[None]:
        def edge(marker: str) -> Parsing[None]:
            for each in (marker, ""):
                taken = yield from self._skip(each)
                self._give("content", "" if self._separate else taken)

        yield from edge(THINK)
        yield from self._until("reasoning" if self._separate else "content", (END_THINK,))
        yield from edge(END_THINK)

    def _calls(self, tools: ToolFormat, *, bare: bool = False) -> Parsing[bool]:
        """False if the first is none."""
        if not (yield from self._call(tools, bare=bare)):
            return False
        while True:
            while (yield from self._skip(*tools.glue)):
                pass
            yield from self._skip("")
            if (yield from self._peek("{")) is None or not (yield from self._call(tools)):
                return True

    def _call(self, tools: ToolFormat, *, bare: bool = False) -> Parsing[bool]:
        opener = next((each for each in tools.openers if self._text.startswith(each, self._at)), "")
        opener = self._take(self._at + len(opener))
        while (brace := self._text.find("{", self._at, self._at + MAX_HEAD_CHARACTERS)) < 0:
            if self._ended or len(self._text) - self._at >= MAX_HEAD_CHARACTERS:
                break
            yield
        if brace < 0 or not (head := tools.head.fullmatch(self._text, self._at, brace)):
            self._give("content", opener)
            return False
        written, body = opener + self._take(brace), (yield from self._object())
        call = _as_call(head.groupdict().get("name"), body, self._names)
        if call and not (bare and self._beside and not _is_bound(body, call[0], self._beside)):
            if self._several or not self.calls:
                self._parts += [Part("call", call[0]), Part("arguments", call[1]), Part("end")]
                self.calls += 1
            return True
        self._give("content", written + body)
        return False

    def _object(self) -> Parsing[str]:
        """Up to its closing brace, or all that is left."""
        taken: list[str] = []
        depth, quoted, at = 0, False, self._at
        while True:
            while found := _SIGNIFICANT.search(self._text, at):
                at = found.end() + (found[0] == "\\")
                quoted ^= found[0] == '"'
                depth += 0 if quoted else (found[0] == "{") - (found[0] == "}")
                if not depth:
                    return "".join([*taken, self._take(at)])
            at = max(0, at - len(self._text))  # an escape may reach into the next text
            taken.append(self._take(len(self._text)))
            if self._ended:
                return "".join(taken)
            yield

    def _until(self, kind: Literal["reasoning", "content"], markers: tuple[str, ...]) -> Parsing[bool]:
        """Gives out text up to one of the markers. False if it ends first."""
        while not (markers and (found := _any_of(markers).search(self._text, self._at))):
            held = () if self._ended else (partial_start(self._text, each, self._at) for each in markers)
            self._give(kind, self._take(min(held, default=len(self._text))))
            if self._ended:
                return False
            yield
        self._give(kind, self._take(found.start()))
        return True

    def _peek(self, *markers: str) -> Parsing[int | None]:
        """Where one of them ends, if it is next after any spaces."""
        while markers:
            if blank := _BLANK.match(self._text, self._at):
                self._blanks.append(blank[0])
                self._at = blank.end()
            rest = self._text[self._at : self._at + 1 + max(map(len, markers))]
            for marker in markers:
                if rest.startswith(marker) and (rest or self._ended):
                    return self._at + len(marker)
            if self._ended or not any(marker.startswith(rest) for marker in markers):
                break
            yield
        return None

    def _skip(self, *markers: str) -> Parsing[str]:
        end = yield from self._peek(*markers)
        return "" if end is None else self._take(end)

    def _take(self, end: int) -> str:
        taken, self._at = self._text[self._at : end], end
        if self._blanks:
            taken, self._blanks = "".join([*self._blanks, taken]), []
        return taken

    def _give(self, kind: Literal["reasoning", "content"], text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


def _is_bound(body: str, name: str, beside: Beside) -> bool:
    """Whether an object with no opener starts as those do that the grammar holds to a tool's schema."""
    quoted = json.dumps(name, ensure_ascii=False)
    if beside == "json":
        return body.startswith(tuple(f'{{"name": {quoted}, "{key}": ' for key in ARGUMENT_KEYS))
    start = re.match(BARE_START, body)
    return bool(start and body.startswith(quoted, start.end()))


def _as_call(name: Any, body: str, names: Container[str]) -> tuple[str, str] | None:
    try:
        arguments = json.loads(body)
        if name is None:
            name = arguments.get("name")
            arguments = arguments.get("arguments", arguments.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and name in names and isinstance(arguments, dict):
            # Encoding refuses half of a surrogate pair, which a model can write as an escape.
            return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
    except (ValueError, RecursionError):
        pass
    return None
