"""An HTTP server's connections: what each may read, hold and cost, and which is closed at a limit."""

import asyncio
import contextlib
import logging
import math
import resource
import socket
import time
from collections.abc import Callable
from typing import cast

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from common.http.limits import FairQueue, Occupancy
from common.http.parser import BadRequest, RequestParser

log = logging.getLogger(__name__)

DIRECT_SEND = "kvbaton.send"  # in a request's scope: for its body's chunks, past the framework's wrappers
MAX_CONNECTIONS = 10_000
MAX_HELD_BYTES = 128 << 20  # by all unfinished requests, pipelined requests and unread replies
FREE_BYTES = 4 << 10  # a connection that holds no more is not worth closing for its memory
MAX_PIPELINED_BYTES = 32 << 20  # behind one request
UNREAD_S = 2  # after which a reply that makes no progress counts as unread
SMALL_READ_BYTES = 8 << 10  # every connection may hold one read while it waits for its turn
SLICE_BYTES = 64 << 10  # of a body, read or written at once
ACCEPT_BATCH = 64
ACCEPT_RETRY_S = 0.01
TURN_S = 0.01  # of one pass of the event loop, for all connections together
HANDLER_S = 0.0005  # what a handler is reckoned to take before it first waits
SYSCALLS_S = 0.0001  # to write a slice, or to close a connection
WARN_EVERY_S = 60


class Connections:
    """Accepts them, and holds what they share."""

    def __init__(self, server: uvicorn.Server) -> None:
        self.server, self.loop = server, asyncio.get_running_loop()
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # The last quarter of the files is for links, transfers, and a batch that has just been accepted.
        self.occupancy: Occupancy[Connection] = Occupancy(
            min(MAX_CONNECTIONS, files * 3 // 4), MAX_HELD_BYTES
        )
        self._batch = min(ACCEPT_BATCH, files // 16)
        self.read_buffer = memoryview(bytearray(SLICE_BYTES))
        self._steps = FairQueue()
        self._spent, self._stepping = 0.0, False
        self._first_start, self._late_handlers = 0.0, 0  # in this pass
        self._warned = -math.inf

    @property
    def crowded(self) -> bool:
        """Whether large reads that wait for their turn could push a burst of good requests over the limit."""
        return len(self._steps) * SLICE_BYTES > MAX_HELD_BYTES // 8

    async def accept(self, listener: socket.socket) -> None:
        """A loop's own server takes one connection in a pass, or thousands before any can be closed."""
        listener.setblocking(False)
        while True:
            accepted = []
            try:
                accepted.append((await self.loop.sock_accept(listener))[0])
                while len(accepted) < self._batch:
                    accepted.append(listener.accept()[0])
            except (BlockingIOError, ConnectionError):
                pass
            except OSError as error:
                self._warn(f"cannot accept a connection ({error.strerror})")
                if oldest := self.occupancy.oldest_closable():
                    oldest.give_way()
                await asyncio.sleep(ACCEPT_RETRY_S)
            await asyncio.gather(*map(self._open, accepted))

    def enforce_limits(self) -> None:
        while connection := self.occupancy.excess():
            self._warn(f"at the limit of {self.occupancy.max_connections} connections or of their memory")
            connection.give_way()

    def take_turn(self, tag: float, step: Callable[[float], float]) -> None:
        """Runs the step at once, unless this pass of the event loop has done its share."""
        self._steps.push(tag, step)
        if not self._stepping:
            self._run_steps()

    async def wait_to_start(self) -> None:
        """Handlers may cost far more than was reckoned. Then the rest wait, and so does parsing."""
        while self._first_start and time.perf_counter() - self._first_start > TURN_S:
            self._late_handlers += 1
            try:
                await asyncio.sleep(0)
            finally:
                self._late_handlers -= 1
        if not self._first_start:
            self._first_start = time.perf_counter()
            self.loop.call_soon(self._handlers_started)

    def _handlers_started(self) -> None:
        self._first_start = 0.0
        self._run_steps()

    def _run_steps(self) -> None:
        self._stepping = True
        try:
            while self._steps and self._spent < TURN_S and not self._late_handlers:
                if not self._spent:
                    self.loop.call_soon(self._next_pass)
                self._spent += self._steps.run_next()
        finally:
            self._stepping = False

    def _next_pass(self) -> None:
        self._spent = 0.0
        self._run_steps()

    async def _open(self, accepted: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the client has left already
            await self.loop.connect_accepted_socket(lambda: Connection(self), accepted)

    def _warn(self, cause: str) -> None:
        if self.loop.time() - self._warned > WARN_EVERY_S:
            self._warned = self.loop.time()
            log.warning("%s: closing the oldest idle, unfinished and unread connections", cause)


class Connection(asyncio.BufferedProtocol):
    """Reads no further than the request under way, unless its handler waits to hear that the client left."""

    def __init__(self, shared: Connections) -> None:
        self._shared, server = shared, shared.server
        self._http = RequestParser(
            self._responded, config=server.config, server_state=server.server_state, app_state={}
        )
        self._app, self._http.app = cast(ASGIApp, self._http.app), self._handle
        self._unparsed = bytearray()
        self._reading, self._ended = True, False
        self._listening = False  # the handler has the whole request, and waits for `http.disconnect`
        self._discarding = False  # whatever follows the request under way
        self._tag, self._has_step = 0.0, False
        self._reply_bytes = 0
        self._unread = False
        self._progress_timer: asyncio.TimerHandle | None = None

    def give_way(self) -> None:
        if self._closable:
            if not (self._transport.is_closing() or self._http.flow.write_paused or self._idle):
                self._http.refuse(503, "The server has too many connections. Try again.")
            self._abort()
        else:
            self._drop_pipeline()
            self._update_occupancy()

    @property
    def _idle(self) -> bool:
        return bool(self._tag) and not (self._http.held_bytes or self._unparsed)

    @property
    def _closable(self) -> bool:
        return self._unread or not (self._http.answering or self._http.flow.write_paused)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)  # so writing pauses exactly while the kernel takes no more
        self._http.connection_made(self._transport)
        self._advance()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()
        self._http.connection_lost(exc)
        # asyncio's transport refers to itself, and collecting a flood's worth of them stalls the loop.
        getattr(self._transport, "__dict__", {}).pop("_read_ready_cb", None)

    def eof_received(self) -> bool:
        self._unparsed.clear()
        self._shared.take_turn(self._tag, self._close)  # thousands may leave together
        return True

    def get_buffer(self, sizehint: int) -> memoryview:
        small = self._http.cycle is None or self._shared.crowded
        return self._shared.read_buffer[: SMALL_READ_BYTES if small else SLICE_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        self._unparsed += self._shared.read_buffer[:nbytes]
        if len(self._unparsed) > MAX_PIPELINED_BYTES:
            self._drop_pipeline()
        self._take_turn()

    def pause_writing(self) -> None:
        if not self._ended:
            self._http.pause_writing()
            self._watch_progress(math.inf)

    def resume_writing(self) -> None:
        self._http.resume_writing()
        self._unread = False
        if self._progress_timer:
            self._progress_timer.cancel()
        # Not from within the transport's own write, which a close would confuse.
        self._shared.loop.call_soon(self._advance)

    def _watch_progress(self, unsent_before: float) -> None:
        unsent = self._transport.get_write_buffer_size()
        self._unread = unsent >= unsent_before
        self._progress_timer = self._shared.loop.call_later(UNREAD_S, self._watch_progress, unsent)
        self._advance()

    def _advance(self) -> None:
        """Called after whatever may have changed what this connection waits for."""
        if self._ended:
            return
        if self._unparsed and self._http.hungry and not (self._has_step or self._transport.is_closing()):
            self._take_turn()
            return
        self._steer_reading()
        self._update_occupancy()
        self._shared.enforce_limits()

    def _take_turn(self) -> None:
        if not self._has_step:
            self._has_step = True
            self._shared.take_turn(self._tag, self._step)
        if self._has_step:
            self._advance()

    def _step(self, tag: float) -> float:
        started, before = time.perf_counter(), self._http.cycle
        if self._discarding:
            self._unparsed.clear()
        elif self._unparsed and self._http.hungry and not self._transport.is_closing():
            self._parse()
        seconds = time.perf_counter() - started + (HANDLER_S if self._http.cycle and not before else 0)
        self._tag, self._has_step = tag + seconds, False
        self._advance()
        return max(seconds, time.perf_counter() - started)

    def _parse(self) -> None:
        if not self._http.held_bytes:
            self._shared.occupancy.remove(self)  # its age counts from a request's first byte
        try:
            self._http.feed(self._unparsed)
        except BadRequest as error:
            log.debug("refused a request: %s", error)
            self._http.refuse(400, str(error))
            self._abort()

    def _steer_reading(self) -> None:
        # A client's leaving is seen only after all that it wrote has been read.
        if self._has_step or (self._unparsed and not self._listening):
            if self._reading:
                self._reading = False
                self._transport.pause_reading()
        elif not self._reading and (self._listening or self._http.hungry):
            self._reading = True
            self._transport.resume_reading()

    def _update_occupancy(self) -> None:
        closable = self._closable
        if closable:
            held = len(self._unparsed) + self._http.held_bytes
            held += self._reply_bytes + self._transport.get_write_buffer_size()
        else:
            held = 0 if self._http.cycle and self._http.cycle.more_body else len(self._unparsed)
        self._shared.occupancy.update(self, closable, held if held > FREE_BYTES else 0)

    def _drop_pipeline(self) -> None:
        """The reply under way is finished first. HTTP has a client send again what was not answered."""
        self._unparsed.clear()
        self._discarding = True
        if self._http.responding:
            self._http.cycle.keep_alive = False
        else:
            self._transport.close()

    def _close(self, tag: float) -> float:
        if self._http.responding:
            self._abort()
        else:
            self._transport.close()
        return SYSCALLS_S

    def _abort(self) -> None:
        self._end()
        self._transport.abort()

    def _end(self) -> None:
        self._ended = True
        self._unparsed.clear()
        self._http.disconnect()
        self._shared.occupancy.remove(self)
        if self._progress_timer:
            self._progress_timer.cancel()

    def _responded(self) -> None:
        self._listening, self._reply_bytes = False, 0
        self._advance()

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        cycle, has_body = self._http.cycle, False

        async def receive_and_read_on() -> Message:
            nonlocal has_body
            if has_body and cycle is self._http.cycle:
                self._listening = True
                self._advance()
            message = await receive()
            has_body = not message.get("more_body")
            if self._ended:
                await self._wait_for_turn(HANDLER_S)
            self._advance()
            return message

        async def send_in_slices(message: Message) -> None:
            """So that a transport never holds a copy of a large reply."""
            body = message.get("body", b"")
            last = max(len(body) - 1, 0) // SLICE_BYTES * SLICE_BYTES
            self._reply_bytes = len(body)
            for start in range(0, last, SLICE_BYTES):
                await send({**message} | {"body": body[start : start + SLICE_BYTES], "more_body": True})
                await self._http.flow.drain()
                await self._wait_for_turn(SYSCALLS_S)
                if self._transport.is_closing():
                    return self._abort()
            await send({**message} | {"body": body[last:]} if last else message)
            if self._http.cycle is cycle and cycle.more_body:
                self._advance()  # it is being answered before it has ended

        await self._shared.wait_to_start()
        if self._ended:
            return
        scope[DIRECT_SEND] = send
        try:
            await self._app(scope, receive_and_read_on, send_in_slices)
        finally:
            del scope[DIRECT_SEND]  # a cycle, which would keep the request until a collection

    async def _wait_for_turn(self, seconds: float) -> None:
        turn = asyncio.Event()

        def step(tag: float) -> float:
            self._tag = tag + seconds
            turn.set()
            return seconds

        self._shared.take_turn(self._tag, step)
        await turn.wait()
