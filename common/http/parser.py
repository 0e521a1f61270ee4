"""uvicorn's HTTP/1.1 protocol, given one request at a time so that it never queues any."""

import asyncio
import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10
BODY_AHEAD_BYTES = 64 << 10  # parsed before the handler asks for them
MAX_FIELDS = 1000
FIELD_OVERHEAD_BYTES = 150  # a tuple and two bytes objects
PIECE_BYTES = 4 << 10  # of a head or of chunks, where a few bytes can cost a call into Python
# Only a blank line ends a head or a chunked body. The last piece may have ended within it.
BLANK_LINE = re.compile(rb"\A\r?\n|\n\r\n")


class BadRequest(Exception):
    pass


class _WriteFlow(FlowControl):
    """The connection decides when to read."""

    def pause_reading(self) -> None:
        pass

    def resume_reading(self) -> None:
        pass


class RequestParser(HttpToolsProtocol):
    """`cycle` is the request under way, from the end of its head until it and its response have ended."""

    def __init__(self, on_response: Callable[[], None], **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._on_response = on_response
        self._forget_request()

    @property
    def responding(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def answering(self) -> bool:
        """Whether the client waits for us, and not we for the rest of its request."""
        return self.responding and (self.cycle.response_started or not self.cycle.more_body)

    @property
    def hungry(self) -> bool:
        if self.cycle is None:
            return not self.flow.write_paused
        return self.cycle.more_body and len(self.cycle.body) <= BODY_AHEAD_BYTES

    @property
    def held_bytes(self) -> int:
        body = len(self.cycle.body) if self.cycle else 0
        return self._head_bytes + self._framing_bytes + FIELD_OVERHEAD_BYTES * len(self.headers) + body

    def feed(self, unparsed: bytearray) -> None:
        """Takes one piece off its front, and never reaches into the next request."""
        if self._body_left:
            size = self._body_left
        else:
            blank = BLANK_LINE.search(unparsed, 0, PIECE_BYTES)
            size = blank.end() if blank else PIECE_BYTES
        piece = unparsed[:size]
        del unparsed[:size]
        if self.cycle is None:
            self._head_bytes += len(piece)
        elif not self._body_left:
            self._framing_bytes += len(piece)
        if max(self._head_bytes, self._framing_bytes) > MAX_HEAD_BYTES:
            raise BadRequest(f"The headers are over {MAX_HEAD_BYTES >> 10} KiB.")
        try:
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade:
                self._decline_upgrade()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if isinstance(error.__context__, BadRequest):
                raise BadRequest(*error.__context__.args) from None
            raise BadRequest("Invalid HTTP request received.") from None

    def refuse(self, status: int, message: str) -> None:
        """The connection's last words, unless a response has begun."""
        if not (self.cycle and self.cycle.response_started):
            fields = f"content-type: text/plain\r\ncontent-length: {len(message)}\r\nconnection: close"
            reply = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{fields}\r\n\r\n{message}"
            self.transport.write(reply.encode())

    def disconnect(self) -> None:
        """Tells the handler, whether or not the transport has bytes left to write."""
        if self.responding:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self.flow.resume_writing()
        self._idle_timer.cancel()
        self._forget_request()

    def _decline_upgrade(self) -> None:
        """httptools skips the body of a request that offers one, so parse its head again without that."""
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % field for field in self.headers if field[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))

    def _forget_request(self) -> None:
        self.cycle = self.scope = None  # type: ignore[assignment]
        self.url, self.headers = b"", []
        self._head_bytes = self._body_left = 0
        self._framing_bytes = 0  # since the body's last byte: chunk sizes, their extensions, and trailers

    def _time_idleness(self) -> None:
        """Until the next head is complete. In uvicorn any byte stops this timer."""
        self._idle_timer = self.loop.call_later(self.config.timeout_keep_alive, self.transport.close)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _WriteFlow(transport)
        self._time_idleness()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        del self.app, self._on_response  # thousands of cycles would stall the loop when they are collected

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.cycle is not None:
            return  # a trailer
        if len(self.headers) == MAX_FIELDS:
            raise BadRequest(f"There are over {MAX_FIELDS} headers.")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._idle_timer.cancel()
            self._body_left = int(dict(self.headers).get(b"content-length", 0))
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        if self._body_left:
            self._body_left -= len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.responding:
            super().on_message_complete()
        elif self.cycle is not None:
            self._forget_request()

    def on_response_complete(self) -> None:
        if self.cycle is None:
            return
        self.cycle.body = bytearray()  # nobody will read it, nor what is still to come
        if not self.cycle.more_body:
            self._forget_request()
        self._time_idleness()
        self._on_response()
