"""Which workers have cached which pages, by their own word. It may be stale, so it is only ever advice."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import count

from common.messages import CacheChanges
from loadbalancer.routing.fleet import Worker


class PrefixIndex:
    """A set of workers is an integer, with one bit for each."""

    def __init__(self) -> None:
        self._cached_on: dict[int, int] = {}  # by a page's short name
        self._pages: dict[Worker, set[int]] = {}
        self._workers: dict[int, Worker] = {}  # by the place of its bit, from 1

    def __len__(self) -> int:
        return len(self._cached_on)

    def pages_of(self, worker: Worker) -> set[int]:
        return self._pages[worker]

    def add(self, worker: Worker) -> None:
        place = next(place for place in count(1) if place not in self._workers)
        self._workers[place], self._pages[worker], worker.bit = worker, set(), 1 << place - 1

    def remove(self, worker: Worker) -> None:
        self._drop(worker, self._pages.pop(worker))
        del self._workers[worker.bit.bit_length()]

    def update(self, worker: Worker, news: CacheChanges) -> None:
        pages, cached_on, bit = self._pages[worker], self._cached_on, worker.bit
        evicted = set(pages) if news.anew else pages.intersection(news.evicted)
        self._drop(worker, evicted)
        pages -= evicted
        pages.update(news.added)
        for name in news.added:
            cached_on[name] = cached_on[name] | bit if name in cached_on else bit

    # A page outlives those that follow it, so whoever has one has its prefix, and a bisection will do.

    def depth(self, names: list[int], worker: Worker, most: int) -> int:
        """How many of the first `most` pages it has cached."""
        pages = self._pages[worker]
        if not most or names[most - 1] in pages:
            return most
        return bisect_left(names, True, 0, most - 1, key=lambda name: name not in pages)

    def deepest(self, names: list[int], among: int, most: int) -> int:
        """The most leading pages, up to `most`, that any of those workers has cached."""
        cached_on = self._cached_on
        return bisect_left(names, True, 0, most, key=lambda name: not cached_on.get(name, 0) & among)

    def cached_on(self, name: int, among: int, turn: int) -> Iterator[Worker]:
        """`turn` changes who comes first."""
        bits = self._cached_on.get(name, 0) & among
        low = bits & ((1 << turn % (bits.bit_length() + 1)) - 1)
        for part in (low, bits ^ low):
            while part:
                worker = self._workers[part.bit_length()]
                part ^= worker.bit
                yield worker

    def _drop(self, worker: Worker, names: Iterable[int]) -> None:
        cached_on = self._cached_on
        for name in names:
            if rest := cached_on[name] ^ worker.bit:
                cached_on[name] = rest
            else:
                del cached_on[name]
