"""Names for full pages of KV. Equal names mean equal contents, on any worker."""

import hashlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from common.fingerprint import KVFingerprint


class CacheKey(NamedTuple):
    """All that shapes a page's KV, or says who may share it, besides its tokens."""

    kv: KVFingerprint
    salt: str = ""

    def page_names(self, tokens: list[int], after: bytes | None = None) -> Iterator[bytes]:
        """Of the full pages of `tokens`, which begin a sequence or follow the page named `after`."""
        name, size = after or hashlib.sha256(msgspec.json.encode(self)).digest(), self.kv.page_size
        pack = struct.Struct(f"<{size}I").pack
        for end in range(size, len(tokens) + 1, size):
            yield (name := hashlib.sha256(name + pack(*tokens[end - size : end])).digest())


def short_name(name: bytes) -> int:
    """Enough to route by. KV itself is only ever found by the whole name."""
    return int.from_bytes(name[:8])
