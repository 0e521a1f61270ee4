"""How a model writes its turn. One description drives the parser, the grammars and the instructions.

It is the template's own text between the names and values, with a hole wherever that text varies.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

ID, INDEX, NAME, KEY, TYPE = HOLES = "«id»", "«index»", "«name»", "«key»", "«type»"
_TYPES = {bool: "boolean", list: "array", dict: "object", type(None): "null"}
MARKER = re.compile(r"<[^<>\s«]{1,64}>|\[/?[A-Z][A-Z_ ]{1,32}\]")
_ATOM = re.compile(rf"«\w+»|{MARKER.pattern}|\w+|\s+|.")
_NAME_MEMBER = re.compile(r"""\{[^{}]*["'](\w+)["']\s*:\s*["']$""")
_ARGUMENTS_MEMBER = re.compile(r"""["'][^{}]*["'](\w+)["']\s*:\s*""")

Wrap = tuple[str, str]  # the text before something, and the text after it


def atoms(text: str) -> list[str]:
    """Markers, holes, words, runs of blanks, and single other characters."""
    return _ATOM.findall(text)


def shared_start(first: str, second: str) -> str:
    return "".join(_shared(atoms(first), atoms(second)))


def shared_end(first: str, second: str) -> str:
    return "".join(_shared(atoms(first)[::-1], atoms(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def padding(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


class Pairs(Struct, frozen=True):
    """Arguments, key by key: `first` key `assign` value, `next` key `assign` value, `last`."""

    first: str
    assign: str
    next: str
    last: str = ""
    text: Wrap | None = None  # around a string that is written as it is. None if it is quoted and escaped
    other: Wrap = ("", "")  # around any other value
    nested: bool = False  # strings within lists and objects are wrapped as `text` too, and keys are bare
    words: tuple[str, str, str] = ("true", "false", "null")
    guard: Wrap | None = None  # also around a string, if it has characters that the template deems unsafe

    @property
    def untyped(self) -> bool:
        """Whether only a schema can tell 1 from "1"."""
        return self.text == self.other

    @property
    def plainly_quoted(self) -> bool:
        return self.text is not None and self.text[1] in ('"', "'")

    def around(self, key: str) -> "Pairs":
        """For one value, whose closer may repeat its key."""
        if KEY not in self.other[1]:
            return self
        text, other = (wrap and (wrap[0], wrap[1].replace(KEY, key)) for wrap in (self.text, self.other))
        return replace(self, text=text, other=other)

    def written(self, arguments: dict[str, Any]) -> str:
        pairs = (f"{key}{self.assign}{self.around(key)._value(value)}" for key, value in arguments.items())
        return f"{self.first}{self.next.join(pairs)}{self.last}" if arguments else ""

    def _value(self, value: Any) -> str:
        if isinstance(value, str) and self.text:
            return value.join(self.text)
        other = [each.replace(TYPE, _TYPES.get(type(value), "number")) for each in self.other]
        if isinstance(value, bool) or value is None:
            return self.words[(True, False, None).index(value)].join(other)
        if self.nested and isinstance(value, list):
            return f"[{self.next.join(map(self._value, value))}]"
        if self.nested and isinstance(value, dict):
            return f"{{{self.next.join(f'{key}:{self._value(each)}' for key, each in value.items())}}}"
        return json.dumps(value, ensure_ascii=False).join(other)


class Envelope(NamedTuple):
    """A JSON object that holds both a call's name and its arguments."""

    name: str  # the keys of the two
    arguments: str
    opener: str  # as in `Calls`, but only what is outside the objects
    between: str | None
    closer: str


class Calls(Struct, frozen=True):
    """`opener` name `middle` arguments, `between` name `middle` arguments, `closer`."""

    opener: str
    middle: str
    between: str | None  # None if a turn has one call
    closer: str
    pairs: Pairs | None = None  # None if the arguments are a JSON object
    anywhere: bool = True  # and otherwise only at the start of an answer
    other_middles: str = ""  # a pattern of what else a model writes there, when no grammar binds it

    @property
    def envelope(self) -> Envelope | None:
        name, arguments = _NAME_MEMBER.search(self.opener), _ARGUMENTS_MEMBER.fullmatch(self.middle)
        if self.pairs or not (name and arguments and "}" in self.closer):
            return None
        between = self.between and self.between.partition("}")[2].rpartition("{")[0]
        return Envelope(
            name[1], arguments[1], self.opener[: name.start()], between, self.closer.partition("}")[2]
        )

    @property
    def lead(self) -> str:
        """The part of the opener that every call has in just that spelling."""
        return (envelope.opener if (envelope := self.envelope) else self.opener).partition("«")[0]

    @property
    def bare(self) -> bool:
        """Whether nothing but its shape tells a call from other text."""
        return not self.lead.strip(' \n[{("')

    @property
    def unspaced(self) -> str:
        """Equal for two that the parser reads alike."""
        return "".join(f"{self.opener}{NAME}{self.middle}{self.closer}{bool(self.pairs)}".split())

    def written(self, calls: Iterable[tuple[str, Any]]) -> str:
        text = ""
        for index, (name, arguments) in enumerate(calls):
            if self.pairs and isinstance(arguments, dict):
                body = self.pairs.written(arguments)
            else:
                body = json.dumps(arguments, ensure_ascii=False)
            between = self.closer + self.opener if self.between is None else self.between
            text += _filled((between if text else self.opener) + NAME + self.middle, name, index) + body
        return text and text + _filled(self.closer, name, index)


def _filled(text: str, name: str, index: int) -> str:
    return text.replace(ID, f"call{index:05}").replace(INDEX, str(index)).replace(NAME, name)


class Format(Struct, frozen=True):
    calls: tuple[Calls, ...] = ()  # each way in which it may write them, the usual one first
    thought: Wrap | None = None
    answer_openers: tuple[str, ...] = ()
    answer_closer: str = ""
    turn_closers: tuple[str, ...] = ()

    def trigger(self, calls: Calls) -> str:
        """The shortest start of an opener that begins nothing else. Under a grammar, a call must follow."""
        lead, trigger = calls.lead.strip(), ""
        others = (*self.answer_openers, self.answer_closer, *(self.thought or ()))
        for atom in atoms(lead):
            trigger += atom
            is_shared = atom.isspace() or any(each.lstrip().startswith(trigger) for each in others)
            if MARKER.search(trigger) and not is_shared:
                return trigger
        return lead or calls.opener.strip()[:1]

    def texts(self) -> Iterator[str]:
        yield from (*(self.thought or ()), *self.answer_openers, self.answer_closer)
        for calls in self.calls:
            yield from (calls.opener, calls.middle, calls.between or "", calls.closer)
            if pairs := calls.pairs:
                yield from (pairs.first, pairs.next, pairs.last)
                for before, after in (pairs.other, pairs.text or pairs.other):
                    yield from (pairs.assign + before, after)
