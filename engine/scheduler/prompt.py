"""A prompt on a worker. All of its choices share it, so it is stored, checked and hashed once."""

from array import array
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from common.cache_key import CacheKey


class Prompt:
    def __init__(self, tokens: list[int], key: CacheKey, names: Iterator[bytes] | None = None) -> None:
        """`names` are those of its full pages, for a caller that knows them without the tokens."""
        self.tokens, self.key = tokens, key
        self.full_pages = len(tokens) // key.kv.page_size
        self._names: list[bytes] = []
        self._coming = names or key.page_names(tokens)

    @cached_property
    def distinct(self) -> "array[int]":
        """Raises OverflowError for a number that could be no token."""
        return array("I", set(self.tokens))

    def page_name(self, index: int) -> bytes:
        if index >= len(self._names):
            self._names += islice(self._coming, index + 1 - len(self._names))
        return self._names[index]
