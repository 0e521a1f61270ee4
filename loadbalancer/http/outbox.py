"""Sends a reply in batches, no faster than its client reads."""

import asyncio

from starlette.types import Scope, Send

from common.http.connections import DIRECT_SEND
from loadbalancer.http.generation.written import Parts

BATCH_BYTES = 256 << 10
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Outbox:
    def __init__(self, scope: Scope, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        self._send, self._direct, self._headers = send, scope[DIRECT_SEND], headers
        self.begun = False
        self.between_events = False  # so that an error event could follow

    async def begin_stream(self) -> None:
        await self._begin(STREAM_HEADERS)
        self.between_events = True

    async def whole(self, parts: Parts) -> None:
        length = b"%d" % sum(map(len, parts))
        await self._begin([(b"content-type", b"application/json"), (b"content-length", length)])
        await self.write(parts, last=True)

    async def write(self, parts: Parts, *, last: bool = False) -> None:
        first = size = 0
        for at, part in enumerate(parts):
            if size >= BATCH_BYTES:
                await self._batch(parts[first:at])
                self.between_events, first, size = False, at, 0
                await asyncio.sleep(0)  # a send that need not wait does not yield
            size += len(part)
        await (self._send if last else self._direct)(
            {"type": "http.response.body", "body": b"".join(parts[first:]), "more_body": not last}
        )
        self.between_events = not last

    async def _batch(self, parts: Parts) -> None:
        await self._direct({"type": "http.response.body", "body": b"".join(parts), "more_body": True})

    async def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.begun = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers + self._headers})
