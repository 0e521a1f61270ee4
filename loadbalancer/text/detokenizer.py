"""Turns a stream of tokens into a stream of text that never has to be taken back."""

from collections.abc import Callable
from typing import NamedTuple

INCOMPLETE = "\ufffd"
CONTEXT_TOKENS = 8
MAX_UNFINISHED_TOKENS = 256


class Decoder(NamedTuple):
    decode: Callable[[list[int]], str]
    # What a token adds after whole characters, once some stream has found out. It is always the same.
    additions: dict[int, str]


class Detokenizer:
    """Holds back the bytes of a character until it is complete."""

    def __init__(self, decoder: Decoder, before: list[int]) -> None:
        """`before` is text that this continues. Some tokenizers drop a leading space without it."""
        decode = self._decode = decoder.decode
        self._additions = decoder.additions
        self._context = before[-CONTEXT_TOKENS:]
        if decode(self._context).endswith(INCOMPLETE):
            self._context = []
        # A byte-wise decoder spoils a whole run of bytes that starts within a character.
        while decode(self._context).startswith(INCOMPLETE):
            del self._context[0]
        self._pending: list[int] = []
        self._begun = bool(decode(self._context))

    def push(self, token: int) -> str:
        plain = self._begun and not self._pending
        if plain and (text := self._additions.get(token)):
            self._context = [token]
            return text
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(INCOMPLETE) and len(self._pending) < MAX_UNFINISHED_TOKENS:
            return ""
        if text:  # a special token has none, and would be no context for the next
            self._context, self._begun = self._pending, True
        if plain and self._decode([token]) in (text, text[1:]):
            self._additions[token] = text
        self._pending = []
        return text

    def flush(self) -> str:
        text, self._pending = self._pending_text(), []
        return text

    def _pending_text(self) -> str:
        known, both = self._decode(self._context), self._decode(self._context + self._pending)
        return both[len(known) :] if both.startswith(known) else self._decode(self._pending)


class StopStrings:
    """Holds back any text that might turn out to begin a stop string."""

    def __init__(self, stops: list[str], *, keep: bool = False) -> None:
        """`keep` leaves the one that matches at the end of the text."""
        self._stops, self._keep = stops, keep
        self._held = self.matched = ""

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        # The first to be complete wins, so the result is the same however the text was cut.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched, self._held = text[start:end], ""
            return text[: end if self._keep else start]
        safe = min(partial_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def partial_start(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts."""
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
