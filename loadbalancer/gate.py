"""Who gets in, and how many at once. A refusal costs no parsing and no tokenizing."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from fastapi import Request
from starlette.requests import ClientDisconnect

from loadbalancer.dispatcher import Dispatcher
from loadbalancer.errors import ApiError, overloaded, unavailable

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 << 20
MAX_UNPARSED_BYTES = 256 << 20  # of all the requests that no worker has yet
BODY_TIMEOUT_S = 60
DRAIN_POLL_S = 0.05


class Gate:
    def __init__(self, dispatcher: Dispatcher, max_queued: int) -> None:
        self._dispatcher, self._max_queued = dispatcher, max_queued
        self.draining = False
        self._inside = 0
        self._arriving: dict[str, int] = {}  # requests being read or tokenized, and their bytes
        self._arriving_bytes = 0

    @property
    def queued(self) -> int:
        return len(self._arriving) + len(self._dispatcher.queued)

    def check_open(self) -> None:
        if self.draining:
            raise unavailable("this load balancer is shutting down")

    async def drain(self) -> None:
        log.info("draining %d requests", self._inside)
        self.draining = True
        while self._inside:
            await asyncio.sleep(DRAIN_POLL_S)

    def admit(self, name: str) -> contextlib.AbstractContextManager[None]:
        self.check_open()
        if self.queued >= self._max_queued:
            raise overloaded(f"{self.queued} requests are queued already")
        self._dispatcher.router.check_room()
        return self.count(name)

    @contextlib.contextmanager
    def count(self, name: str) -> Iterator[None]:
        """Lasts until the response's last byte."""
        self._inside += 1
        self._arriving[name] = 0
        try:
            yield
        finally:
            self._inside -= 1
            self.arrived(name)

    def arrived(self, name: str) -> None:
        """From here on the dispatcher counts it."""
        self._arriving_bytes -= self._arriving.pop(name, 0)

    async def read_body(self, name: str, request: Request) -> bytes:
        chunks = []
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for chunk in request.stream():
                    chunks.append(chunk)
                    self._arriving[name] += len(chunk)
                    self._arriving_bytes += len(chunk)
                    if self._arriving[name] > MAX_BODY_BYTES:
                        raise ApiError(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB. Send less.")
                    if self._arriving_bytes > MAX_UNPARSED_BYTES:
                        raise overloaded(f"{MAX_UNPARSED_BYTES >> 20} MiB of requests are being read already")
        except (TimeoutError, ClientDisconnect):
            raise ApiError(408, f"the body did not arrive within {BODY_TIMEOUT_S} s") from None
        return b"".join(chunks)
