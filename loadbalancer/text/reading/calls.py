"""Reads a run of calls. Each one's name is given out at once, and its arguments as they arrive."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import regex

from loadbalancer.text.formats import Envelope, Format, padding
from loadbalancer.text.reading.literals import literal
from loadbalancer.text.reading.pairs import PairReader
from loadbalancer.text.reading.patterns import A_NAME, Patterns, patterns_of
from loadbalancer.text.reading.reader import Match, Reader, Reading, discard

Kind = Literal["reasoning", "content", "call", "arguments", "end"]
Beside = Literal["text", "json"]  # what an answer may be, other than calls
Head = tuple[Patterns, Match]

ARGUMENT_KEYS, OTHER_KEYS = ("arguments", "parameters"), ("type", "id")
_MEMBER = regex.compile(r"""\s*+,?\s*+["'](\w+)["']\s*+:""")
_QUOTED_NAME = regex.compile(rf"""["']{A_NAME}["']""")
_OBJECT_END = regex.compile(r"\s*+,?\s*+\}")
_NEXT_OBJECT = regex.compile(r"\s*+[,;]?\s*+\{")
_LIST_END = regex.compile(r"\s*+\]")


class Expected(NamedTuple):
    """What a request says of its calls."""

    tools: Mapping[str, Any]  # the schemas of those that it declares
    several: bool = True
    beside: Beside | None = None  # None if no grammar binds the calls
    bound: frozenset[str] = frozenset()  # the tools whose schemas that grammar has


class CallReader:
    def __init__(
        self, reader: Reader, form: Format, expected: Expected, give: Callable[[Kind, str], None]
    ) -> None:
        self._reader, self._expected, self._out = reader, expected, give
        self._all = [patterns_of(calls) for calls in form.calls]
        # Under a grammar, only what it binds is a call. A string in a JSON answer may quote an opener.
        self._anywhere = [each for each in self._all if each.calls.anywhere and expected.beside != "json"]
        self.triggers = tuple(
            pad + form.trigger(each.calls)
            for each in self._anywhere
            for pad in {padding(each.calls.opener), ""}
        )
        self.count = 0

    def head(self, *, at_start: bool = False) -> Reading[Head | None]:
        """If a call starts here. Nothing is read."""
        reader, (tools, _, beside, _) = self._reader, self._expected
        for patterns in self._all if at_start else self._anywhere:
            if beside and patterns.bare:
                start = yield from reader.peek(patterns.bound_starts[beside])
                if not (start and start["name"] in tools):
                    continue
            if found := (yield from reader.peek(patterns.first)):
                is_prose = patterns.bare and not (at_start or patterns.envelope or found["name"] in tools)
                if not is_prose:
                    return patterns, found
        return None

    def read(self, head: Head, held: str = "", *, at_start: bool = False) -> Reading[bool]:
        """False if it is no call after all. What was read is then content, after the blanks `held`."""
        reader, called = self._reader, False
        while True:
            patterns, found = head
            if not (envelope := patterns.envelope):
                reader.pass_over(found)
                yield from self._arguments(patterns, found["name"])
            elif not (yield from self._enveloped(patterns, envelope, found, held, at_start or called)):
                return called
            called, held = True, ""
            if not (later := (yield from self._later(patterns))):
                break
            head = later
        for closer in (*[_LIST_END] * bool(envelope and "]" not in envelope.closer), *patterns.closers):
            if end := (yield from reader.peek(closer, or_cut=True)):
                reader.pass_over(end)
                if closer is not _LIST_END:
                    break
        return True

    def _later(self, last: Patterns) -> Reading[Head | None]:
        for patterns in (last, *self._all):
            if patterns.later and (found := (yield from self._reader.peek(patterns.later))):
                return patterns, found
        if last.envelope and (found := (yield from self._reader.peek(_NEXT_OBJECT))):
            return last, found
        return None

    def _give(self, kind: Kind, text: str = "") -> None:
        self.count += kind == "call"
        if self._expected.several or self.count == 1:
            self._out(kind, text)

    def _give_arguments(self, text: str) -> None:
        self._give("arguments", text)

    def _end(self, whole: bool) -> Reading[None]:
        """A call that the model botched ends too, unless the answer does."""
        if not whole:
            yield from self._reader.run()
        if whole or not self._reader.spent:
            self._give("end")

    def _arguments(self, patterns: Patterns, name: str) -> Reading[None]:
        self._give("call", name)
        if patterns.calls.pairs:
            schema = self._expected.tools.get(name)
            pairs = PairReader(self._reader, patterns, self._give_arguments, schema, self.triggers, self.head)
            yield from self._end((yield from pairs.read(bound=name in self._expected.bound)))
        else:
            yield from self._end((yield from literal(self._reader, self._give_arguments)))

    def _enveloped(
        self, patterns: Patterns, envelope: Envelope, head: Match, held: str, at_start: bool
    ) -> Reading[bool]:
        """The object's members may come in any order, and there may be others."""
        reader, keys = self._reader, (envelope.arguments, *ARGUMENT_KEYS)
        reader.mark()
        reader.pass_over(head)
        name, begun, whole, has_strays = "", False, True, False
        early: list[str] | None = None  # arguments that come before the name

        def begin(has_arguments: bool) -> bool:
            is_sure = not patterns.bare or name in self._expected.tools or (has_arguments and at_start)
            if name and is_sure:
                reader.unmark()
                self._give("call", name)
                self._give_arguments("".join(early or ()))
            return bool(name and is_sure)

        while whole and (member := (yield from reader.peek(_MEMBER))):
            reader.pass_over(member)
            yield from reader.run()
            if member[1] == envelope.name and not name:
                if not (quoted := (yield from reader.peek(_QUOTED_NAME))):
                    break
                reader.pass_over(quoted)
                name = quoted["name"]
                begun = begin(early is not None)
            elif member[1] in keys and early is None:
                early = []
                begun = begun or begin(bool((yield from reader.next_of("{"))))
                whole = yield from self._object(self._give_arguments if begun else early.append)
            elif patterns.bare and not begun and member[1] not in OTHER_KEYS:
                break
            else:
                has_strays |= member[1] not in OTHER_KEYS
                whole = yield from literal(reader, discard)
        if not begun:
            self._out("content", held + reader.unmark())
            return False
        if end := (yield from reader.peek(_OBJECT_END)):
            reader.pass_over(end)
        if early is None:  # clients take no text for no arguments, so lost ones are left open
            self._give_arguments("{}" if end and not has_strays else "{")
            whole = whole and bool(end)
        if not whole and (cut := (yield from reader.peek(_MEMBER, or_cut=True))) and cut.partial:
            reader.pass_over(cut)
        yield from self._end(whole)
        return True

    def _object(self, give: Callable[[str], None]) -> Reading[bool]:
        """Some models write it as a string of JSON, or as null."""
        if (yield from self._reader.next_of("{")):
            return (yield from literal(self._reader, give))
        pieces: list[str] = []
        if whole := (yield from literal(self._reader, pieces.append)):
            text = "".join(pieces)
            give("{}" if text in ('""', "null", "[]") else json.loads(text) if text[0] == '"' else text)
        return whole
