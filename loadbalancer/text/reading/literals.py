"""Rewrites a value as JSON while it arrives. It may be JSON, Python, or JSON with bare keys."""

import json
import re
from collections.abc import Callable

import regex

from loadbalancer.text.reading.reader import Give, Reader, Reading

WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = regex.compile(r"([^\n:{}\[\],<>]+)(?P<end>):")
_ESCAPED = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_SHORT_ESCAPE = re.compile(r"\\(.)")
_EASY = {quote: re.compile(rf"""(?:[^{quote}\\]++|\\["'\\/bfnrt])*+""") for quote in "\"'"}
_PAIR = regex.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_ESCAPE = regex.compile(r"""\\(?:["'\\/bfnrt]|(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}))""")

# Reads a string in a format's own quotes, given what closes the values around it. None if none is next.
OwnString = Callable[[list[str]], Reading[bool | None]]


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def literal(reader: Reader, give: Give, own_string: OwnString | None = None) -> Reading[bool]:
    """False if it stops early, at the end of the text or at something that cannot be there."""
    closers: list[str] = []
    while True:
        yield from reader.run()
        opened, whole = "", (yield from own_string(closers)) if own_string else None
        if whole is None and (opened := (yield from reader.skip("{", "["))):
            give(opened)
            closers.append("}" if opened == "{" else "]")
        elif not (whole or (whole is None and (yield from _scalar(reader, give)))):
            return False
        while closers:
            yield from reader.run()
            comma = "" if opened else (yield from reader.skip(","))
            yield from reader.run()
            if not (yield from reader.skip(closers[-1])):
                break
            give(closers.pop())
            opened = ""
        else:
            return True
        if not (opened or comma):
            return False
        give(comma and ", ")
        if closers[-1] == "}" and not (yield from _key(reader, give)):
            return False


def _key(reader: Reader, give: Give) -> Reading[bool]:
    if quote := (yield from reader.skip('"', "'")):
        yield from _string(reader, quote, give)
    elif bare := (yield from reader.peek(_BARE_KEY)):
        give(f'"{escaped(reader.pass_over(bare).strip())}"')
    else:
        return False
    yield from reader.run()
    if colon := (yield from reader.skip(":")):
        give(": ")
    return bool(colon)


def _scalar(reader: Reader, give: Give) -> Reading[bool]:
    if quote := (yield from reader.skip('"', "'")):
        return (yield from _string(reader, quote, give))
    if word := (yield from reader.run(_WORD)):
        give(WORDS.get(word) or (word if NUMBER.fullmatch(word) else f'"{word}"'))
    return bool(word)


def _string(reader: Reader, quote: str, give: Give) -> Reading[bool]:
    give('"')
    while True:
        if text := reader.some(_EASY[quote]):
            give(escaped(_SHORT_ESCAPE.sub(lambda found: _ESCAPED[found[1]], text)))
        ahead = yield from reader.next_of(quote, "\\")
        if ahead == quote:
            reader.take(1)
            give('"')
            return True
        if ahead:
            give(escaped((yield from _escape(reader))))
        elif reader.spent:
            return False


def _escape(reader: Reader) -> Reading[str]:
    if pair := (yield from reader.peek(_PAIR)):
        return str(json.loads(f'"{reader.pass_over(pair)}"'))
    if not (found := (yield from reader.peek(_ESCAPE))):
        return reader.take(1)  # as in Python, the backslash stays
    reader.pass_over(found)
    if not found[1]:
        return _ESCAPED[found[0][1]]
    # Half of a surrogate pair could be neither sent to the client nor taken back from it.
    code = int(found[1][1:], 16)
    return "\ufffd" if 0xD800 <= code < 0xE000 else chr(code)
