"""A prompt on a worker. All of its choices share it, so it is stored, checked and hashed once."""

from array import array
from functools import cached_property

from common.hashing import page_hash


class Prompt:
    def __init__(self, tokens: list[int], root: bytes, page_size: int) -> None:
        self.tokens, self.page_size = tokens, page_size
        self.full_pages = len(tokens) // page_size
        self.chain = [root]  # and then its pages' names, so far

    @cached_property
    def distinct(self) -> "array[int]":
        """Raises OverflowError for a number that could be no token."""
        return array("I", set(self.tokens))

    def name_after(self, pages: int) -> bytes:
        """The name of the last of that many pages."""
        while len(self.chain) <= pages:
            start = (len(self.chain) - 1) * self.page_size
            self.chain.append(page_hash(self.chain[-1], self.tokens[start : start + self.page_size]))
        return self.chain[pages]
