"""Rewrites arguments that are written key by key as a JSON object, while they arrive."""

from collections.abc import Callable
from typing import Any

from loadbalancer.text.formats import Wrap, padding
from loadbalancer.text.reading.literals import NUMBER, escaped, literal
from loadbalancer.text.reading.patterns import Patterns, pattern_of
from loadbalancer.text.reading.reader import Give, Reader, Reading, discard
from loadbalancer.text.schemas import argument, plain_strings, types_of

MAX_NESTING = 32  # of a string with no escapes. In a deeper one, the first closing quote ends it
_TYPES = {'"': "string", "[": "array", "{": "object", "t": "boolean", "f": "boolean", "n": "null"}


class PairReader:
    def __init__(
        self,
        reader: Reader,
        patterns: Patterns,
        give: Give,
        schema: Any,
        triggers: tuple[str, ...],
        at_call: Callable[[], Reading[object]],
    ) -> None:
        """`at_call` says whether a call starts at one of the `triggers`."""
        assert patterns.calls.pairs
        self._reader, self._patterns, self._pairs, self._give = reader, patterns, patterns.calls.pairs, give
        self._schema, self._triggers, self._at_call = schema, triggers, at_call
        self._seen: set[str] = set()

    def read(self, *, bound: bool) -> Reading[bool]:
        """`bound` if a grammar holds them to the schema. False if they stop early."""
        reader, patterns, pairs = self._reader, self._patterns, self._pairs
        self._give("{")
        while not (yield from reader.peek(patterns.no_more)):
            if not (
                pair := (yield from reader.peek(patterns.next_pair if self._seen else patterns.first_pair))
            ):
                if reader.ended and (yield from reader.peek(patterns.next_pair, or_cut=True)):
                    yield from reader.until((), discard)
                    return False
                if not (end := (yield from reader.peek(patterns.loose_end))):
                    return False
                reader.pass_over(end)
                break
            reader.pass_over(pair)
            self._give(f'{", " * bool(self._seen)}"{escaped(pair["key"])}": ')
            self._seen.add(pair["key"])
            self._pairs = pairs.around(pair["key"])
            if not (yield from self._value(argument(pair["key"], self._schema, self._schema), bound)):
                return False
        if last := (yield from reader.peek(patterns.last)):
            reader.pass_over(last)
        self._give("}")
        return True

    def _value(self, schema: Any, bound: bool) -> Reading[bool]:
        reader, pairs = self._reader, self._pairs
        if not pairs.untyped:
            yield from reader.run()
            if pairs.text and (yield from reader.skip(pairs.text[0].lstrip())):
                return (yield from self._string(pairs.text, padded=True))
            if opener := (yield from reader.peek(pattern_of(pairs.other[0]))):
                reader.pass_over(opener)
            return (yield from self._literal())
        padded = (yield from reader.skip(pairs.other[0])) == pairs.other[0]
        if pairs.guard and (yield from reader.skip(pairs.guard[0])):
            return (yield from self._string(("", pairs.guard[1] + pairs.other[1]), padded=True))
        types = types_of(schema, self._schema)
        if bound and schema and schema is not True and not plain_strings(schema, self._schema):
            return (yield from self._literal())
        if "string" not in types:
            reader.mark()
            yield from reader.run()
            nests = yield from reader.next_of("[", "{")
            reader.rewind()
            if nests:
                return (yield from self._literal())
        if types != {"string"} and (value := (yield from self._typed(types))):
            self._give(value)
            return True
        return (yield from self._string(pairs.other, padded=padded))

    def _literal(self) -> Reading[bool]:
        reader, closer = self._reader, self._pairs.other[1].strip()
        whole = yield from literal(reader, self._give, self._nested if self._pairs.nested else None)
        if closer and not (yield from reader.peek(pattern_of(self._pairs.other[1]))):
            # The client gets what the model botched, so that it can say what is wrong.
            whole = bool((yield from reader.until((closer,), self._give)))
        if end := (yield from reader.peek(pattern_of(self._pairs.other[1]))):
            reader.pass_over(end)
        return whole

    def _typed(self, types: frozenset[str]) -> Reading[str]:
        """The value, if it is a literal of one of the types. Otherwise nothing is read."""
        reader, pieces = self._reader, list[str]()
        reader.mark()
        is_text = "string" in types and ((yield from reader.run()) or (yield from reader.next_of('"', "'")))
        if not is_text and (yield from literal(reader, pieces.append)):
            value = "".join(pieces)
            kind = "number" if NUMBER.fullmatch(value) else _TYPES[value[0]]
            fits = kind in types if "string" in types else True
            if (
                fits
                and kind != "string"
                and (end := (yield from reader.peek(pattern_of(self._pairs.other[1]))))
            ):
                for ending in self._patterns.endings(self._pairs.other[1], ()):
                    if (yield from reader.peek(ending, or_cut=True)):
                        reader.take(len(end[0]))
                        reader.unmark()
                        return value
        reader.rewind()
        return ""

    def _nested(self, closers: list[str]) -> Reading[bool | None]:
        if not (wrap := self._pairs.text) or not (yield from self._reader.skip(wrap[0])):
            return None
        return (yield from self._string(wrap, padded=True, nesting=tuple(closers[: -MAX_NESTING - 2 : -1])))

    def _string(self, wrap: Wrap, *, padded: bool, nesting: tuple[str, ...] = ()) -> Reading[bool]:
        """It has no escapes, and may hold its own closer. So what follows a closer says if it is the end."""
        reader, pad, closer = self._reader, padding(wrap[1]), wrap[1].strip()

        def give(text: str) -> None:
            self._give(escaped(text))

        self._give('"')
        while found := (yield from reader.until((pad + closer, closer), give)):
            unpadded = padded and found != pad + closer
            if len(nesting) > MAX_NESTING or (yield from self._ends(wrap[1], closer, nesting, unpadded)):
                if end := (yield from reader.peek(pattern_of(wrap[1]), or_cut=True)):
                    reader.pass_over(end)
                self._give('"')
                return True
            give(reader.take(len(found)))
        return False

    def _ends(self, wrap: str, closer: str, nesting: tuple[str, ...], unpadded: bool) -> Reading[bool]:
        reader, (more, final) = self._reader, self._patterns.endings(wrap, nesting)
        if found := (yield from reader.peek(more, or_cut=True)):
            if found.partial or nesting or found.groupdict().get("name"):
                return True
            # Without its padding, it is the end only before a key that the schema names.
            is_named = argument(found["key"], self._schema, self._schema) is not None
            return found["key"] not in self._seen and (is_named or not unpadded)
        if not (found := (yield from reader.peek(final, or_cut=True))):
            return False
        # Text follows the call, unless another ending comes before any other call does.
        reader.mark()
        reader.pass_over(found)
        is_end = True
        while marker := (yield from reader.until((closer, *self._triggers), discard)):
            if marker != closer and (yield from self._at_call()):
                break
            if marker == closer and ((yield from reader.peek(more)) or (yield from reader.peek(final))):
                is_end = False
                break
            reader.take(len(marker))
        reader.rewind()
        return is_end
