"""Tokenizes a long text in overlapping windows, and gives the tokens of the whole.

A tokenizer takes up to 400 bytes of memory for each character, and cannot be stopped. But a token depends
only on the text near it. So two windows are joined in a stretch that is far from the edges of both, once they
have been seen to agree on every token there.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from tokenizers import Tokenizer

WINDOW = 1 << 16  # characters
MARGIN = 1 << 9
MAX_SHIFTS = 128


class NoSeam(Exception):
    pass


class _Window(NamedTuple):
    begin: int
    ids: list[int]
    starts: list[int]  # of each token, in the whole text

    def between(self, first: int, end: int) -> list[tuple[int, int]]:
        part = slice(bisect_left(self.starts, first), bisect_left(self.starts, end))
        return list(zip(self.ids[part], self.starts[part], strict=True))


def in_windows(tokenizer: Tokenizer, text: str, size: int = WINDOW) -> Iterator[list[int]]:
    """Runs of token ids, with no special tokens added. Raises NoSeam."""

    def read(begin: int, length: int) -> _Window:
        # Only the batch calls let go of the GIL.
        [encoding] = tokenizer.encode_batch([text[begin : begin + length]], add_special_tokens=False)
        return _Window(begin, encoding.ids, [begin + start for start, _ in encoding.offsets])

    window, done = read(0, size), 0
    while window.begin + size < len(text):
        # Blanks are grouped by what follows them, however far off that is.
        end = window.begin + len(text[window.begin : window.begin + size].rstrip()) - MARGIN
        seam = end - MARGIN
        if seam - 2 * MARGIN < max(done, window.begin) or not (stretch := window.between(seam, end)):
            raise NoSeam(f"it has a run of over {size - 5 * MARGIN:,} blanks")
        # In a run of one character, or of digits, it matters where a window begins.
        aligned = window.starts[bisect_left(window.starts, seam - MARGIN)]
        begins = range(aligned, aligned - MAX_SHIFTS, -1)
        agreeing = (at for at in begins if read(at, end + MARGIN - at).between(seam, end) == stretch)
        following = read(next(agreeing, aligned), size)
        if following.between(seam, end) != stretch:
            raise NoSeam(f"its tokens near character {seam:,} depend on text that is far off")
        yield window.ids[bisect_left(window.starts, done) : bisect_left(window.starts, seam)]
        window, done = following, seam
    yield window.ids[bisect_left(window.starts, done) :]
