"""Tokenizes a long text in overlapping windows, and gives the tokens of the whole.

A tokenizer takes up to 400 bytes of memory for each character, and cannot be stopped. But a token depends
only on the text near it. So two windows are joined in a stretch that is far from the edges of both, once they
have been seen to agree on every token there.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial

from tokenizers import Tokenizer

WINDOW = 1 << 16  # characters
MARGIN = 1 << 9
MAX_SHIFTS = 128
MAX_BLANKS = 1 << 18
SOLID = re.compile(r"\S")


class NoSeam(Exception):
    pass


class _Window:
    def __init__(self, tokenizer: Tokenizer, text: str, begin: int, end: int) -> None:
        # Only the batch calls let go of the GIL.
        [self._encoding] = tokenizer.encode_batch([text[begin:end]], add_special_tokens=False)
        self.begin, self.end = begin, end
        self.ids: list[int] = self._encoding.ids

    def start(self, token: int) -> int:
        """In the whole text."""
        span = self._encoding.token_to_chars(token)
        assert span, "only added special tokens have none"
        return self.begin + span[0]

    def first_from(self, character: int) -> int:
        return bisect_left(range(len(self.ids)), character, key=self.start)

    def between(self, first: int, end: int) -> list[tuple[int, int]]:
        return [(self.ids[at], self.start(at)) for at in range(self.first_from(first), self.first_from(end))]


def in_windows(tokenizer: Tokenizer, text: str, size: int = WINDOW) -> Iterator[list[int]]:
    """Runs of token ids, with no special tokens added. Raises NoSeam."""
    read = partial(_Window, tokenizer, text)

    def window_at(begin: int) -> _Window:
        """Blanks are grouped by what follows them, however far off that is. So it does not end in any."""
        solid = SOLID.search(text, begin + size, begin + size + MAX_BLANKS)
        if solid is None and begin + size + MAX_BLANKS < len(text):
            raise NoSeam(f"it has a run of over {MAX_BLANKS:,} blanks")
        return read(begin, solid.end() if solid else len(text))

    window, done = window_at(0), 0
    while window.end < len(text):
        seam, end = window.end - 2 * MARGIN, window.end - MARGIN
        if not (stretch := window.between(seam, end)):
            raise NoSeam(f"no token begins near character {seam:,}")
        # In a run of one character, or of digits, it matters where a window begins.
        aligned = window.start(window.first_from(seam - MARGIN))
        begins = range(aligned, aligned - MAX_SHIFTS, -1)
        agreeing = (at for at in begins if read(at, window.end).between(seam, end) == stretch)
        following = window_at(next(agreeing, aligned))
        if following.between(seam, end) != stretch:
            raise NoSeam(f"its tokens near character {seam:,} depend on text that is far off")
        yield window.ids[window.first_from(done) : window.first_from(seam)]
        window, done = following, seam
    yield window.ids[window.first_from(done) :]
