"""A text that is still arriving. Each way to read it waits until more text could not change the result."""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

MAX_LOOK = 1024  # characters that a pattern may span
_BLANKS = re.compile(r"\s*")

T = TypeVar("T")
Reading = Generator[None, None, T]  # it yields to wait for more text
Give = Callable[[str], object]
Pattern = regex.Pattern[str]
Match = regex.Match[str]


def discard(text: str) -> None:
    pass


class Reader:
    """Only a few characters are kept between two feeds, so the time is in proportion to the text."""

    def __init__(self) -> None:
        self._text, self._at, self.ended = "", 0, False
        self._mark: int | None = None
        self._since_mark: list[str] = []  # of the text that feeds have dropped

    def feed(self, text: str, last: bool) -> None:
        if self._mark is not None:
            self._since_mark.append(self._text[self._mark : self._at])
            self._mark = 0
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, last

    @property
    def spent(self) -> bool:
        return self.ended and self._at == len(self._text)

    def take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        return taken

    def pass_over(self, match: Match) -> str:
        """Up to its group `end`, if it has one."""
        return self.take((match.start("end") if "end" in match.re.groupindex else match.end()) - self._at)

    def mark(self) -> None:
        self._mark, self._since_mark = self._at, []

    def unmark(self) -> str:
        """Returns all that was read since the mark."""
        mark, self._mark = self._mark, None
        return "".join([*self._since_mark, self._text[mark : self._at]])

    def rewind(self) -> None:
        assert self._mark is not None
        if self._since_mark:
            self._text = "".join([*self._since_mark, self._text])
        self._at, self._mark, self._since_mark = self._mark, None, []

    def next_of(self, *literals: str) -> Reading[str]:
        """The first of them that comes next, or an empty string."""
        for literal in literals:
            while not self._text.startswith(literal, self._at):
                rest = len(self._text) - self._at
                if self.ended or rest >= len(literal) or not literal.startswith(self._text[self._at :]):
                    break
                yield
            else:
                return literal
        return ""

    def skip(self, *literals: str) -> Reading[str]:
        return self.take(len((yield from self.next_of(*literals))))

    def peek(self, pattern: Pattern, *, or_cut: bool = False) -> Reading[Match | None]:
        """With `or_cut`, a match that the end of the text cuts short counts too."""
        while True:
            found = pattern.match(self._text, self._at, self._at + MAX_LOOK, partial=True)
            if not (found and found.partial):
                return found
            if len(self._text) - self._at >= MAX_LOOK:
                return None
            if self.ended:
                return found if or_cut else None
            yield

    def some(self, pattern: re.Pattern[str]) -> str:
        """As much of a run as has come."""
        found = pattern.match(self._text, self._at)
        return self.take(found.end() - self._at) if found else ""

    def run(self, pattern: re.Pattern[str] = _BLANKS) -> Reading[str]:
        """A whole run of some class of characters."""
        pieces = [self.some(pattern)]
        while self._at == len(self._text) and not self.ended:
            yield
            pieces.append(self.some(pattern))
        return "".join(pieces)

    def until(self, markers: tuple[str, ...], give: Give) -> Reading[str]:
        """Gives out the text before the first marker, and returns that unread. Empty if none comes."""
        whole, whole_or_begun = _searches(markers)
        while True:
            found = (
                (whole if self.ended else whole_or_begun).search(self._text, self._at) if markers else None
            )
            if text := self.take((found.start() if found else len(self._text)) - self._at):
                give(text)
            if found and found.lastindex:
                return found[0]
            if self.ended:
                return ""
            yield


@functools.lru_cache(256)
def _searches(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    begun = "|".join(sorted({re.escape(each[:end]) for each in markers for end in range(1, len(each))}))
    firsts = re.escape("".join(each[:1] for each in markers)) or "."
    return re.compile(f"({whole})"), re.compile(rf"(?=[{firsts}])(?:(?:{begun or '(?!)'})\Z|({whole}))")
