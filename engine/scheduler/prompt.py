"""A prompt on a worker. All of its choices share it, so it is stored, checked and hashed once."""

from array import array
from functools import cached_property
from itertools import islice

from common.cache_key import CacheKey
from common.messages import Job


class Prompt:
    def __init__(self, job: Job, key: CacheKey) -> None:
        self.tokens, self.key = job.prompt, key
        self.full_pages = len(self.tokens) // key.kv.page_size
        self.names: list[bytes] = []  # of its full pages, as far as they have been asked for
        self._more_names = key.page_names(self.tokens)

    @cached_property
    def distinct(self) -> "array[int]":
        """Raises OverflowError for a number that could be no token."""
        return array("I", set(self.tokens))

    def page_name(self, index: int) -> bytes:
        if index >= len(self.names):
            self.names += islice(self._more_names, index + 1 - len(self.names))
        return self.names[index]
