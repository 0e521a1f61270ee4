"""A reply's JSON, written as its tokens come. So no large reply is ever built, or copied, in one go."""

import msgspec

CHUNK_BYTES = 8 << 10
Parts = list[bytes]  # to be sent one after another

_fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_CLOSERS = {b'"': b'"', b"[": b"]"}
HOLE = msgspec.Raw(b"\0")  # no JSON has this byte


class _Run:
    """A string or a list."""

    def __init__(self, opener: bytes, chunks: Parts) -> None:
        self.opener, self.chunks = opener, chunks

    def extend(self, inside: bytes) -> None:
        if self.chunks and inside and self.opener == b"[":
            inside = b"," + inside
        if self.chunks and len(self.chunks[-1]) < CHUNK_BYTES:
            self.chunks[-1] += inside
        elif inside:
            self.chunks.append(inside)


class Written:
    """An object that grows by deltas, in the way that a client joins a stream's chunks.

    Strings and lists are appended to, objects are joined field by field, null changes nothing, and any
    other value replaces the last.
    """

    def __init__(self) -> None:
        self.fields: dict[str, bytes | _Run | Written] = {}
        self.bytes = 0  # of memory that it shares with no other

    def grow(self, delta: object) -> int:
        """Returns by how many bytes."""
        grown = self._join(msgspec.json.encode(delta))
        self.bytes += grown
        return grown

    def copy(self) -> "Written":
        """It shares what has been written so far."""
        twin = Written()
        for name, value in self.fields.items():
            if isinstance(value, _Run):
                value = _Run(value.opener, [*value.chunks])
            twin.fields[name] = value.copy() if isinstance(value, Written) else value
        return twin

    def parts(self) -> Parts:
        parts = [b"{"]
        for number, (name, value) in enumerate(self.fields.items()):
            parts.append(b"%b%b:" % (b"," if number else b"", msgspec.json.encode(name)))
            if isinstance(value, _Run):
                parts += [value.opener, *value.chunks, _CLOSERS[value.opener]]
            else:
                parts += value.parts() if isinstance(value, Written) else [value]
        return [*parts, b"}"]

    def _join(self, delta: bytes) -> int:
        grown = 0
        for name, raw in _fields_of(delta).items():
            value, known = bytes(raw), self.fields.get(name)
            if (opener := value[:1]) in _CLOSERS:
                if not isinstance(known, _Run):
                    known = self.fields[name] = _Run(opener, [])
                known.extend(value[1:-1])
                grown += len(value) - 2
            elif opener == b"{":
                if not isinstance(known, Written):
                    known = self.fields[name] = Written()
                grown += known._join(value)
            elif known is None or value != b"null":
                self.fields[name] = value
        return grown


def event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


def filled(frame: bytes, objects: list[Written]) -> Parts:
    """Puts the objects in place of the frame's holes."""
    parts, *rest = [[each] for each in frame.split(b"\0")]
    for written, after in zip(objects, rest, strict=True):
        parts += written.parts() + after
    return parts
