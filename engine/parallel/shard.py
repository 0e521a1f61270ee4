"""A rank's place among its worker's ranks."""

from typing import NamedTuple


class Shard(NamedTuple):
    rank: int = 0
    size: int = 1

    def share(self, count: int, width: int = 1) -> slice:
        """This rank's run of `count` items that are each `width` wide. Runs differ by one item at most."""
        return slice(count * self.rank // self.size * width, count * (self.rank + 1) // self.size * width)

    def kv_heads(self, count: int, width: int = 1) -> slice:
        """With more ranks than heads, neighbouring ranks have the same one."""
        first = count * self.rank // self.size
        return slice(first * width, (first + max(1, count // self.size)) * width)


def divides_kv(kv_heads: int, size: int) -> bool:
    return size > 0 and not (kv_heads % size and size % kv_heads)
