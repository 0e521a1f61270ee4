"""Runs an HTTP server."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from common.http.connections import Connections

STALL_S = 60  # for which a client may leave what we send unread
KEEP_ALIVE_S = 620  # longer than clients and cloud proxies keep an idle connection, so they close first
SHUTDOWN_S = 2
UNSENT_BYTES = 128 << 10  # that the kernel keeps for a client that does not read, in place of megabytes
# Some of conda's Pythons are built without these names, and the numbers are Linux's.
TCP_NOTSENT_LOWAT, TCP_USER_TIMEOUT = getattr(socket, "TCP_NOTSENT_LOWAT", 25), 18


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stop = asyncio.Event()

    async def main_loop(self) -> None:
        # uvicorn's own polls ten times a second, which is most of what an idle process would cost.
        while not self.stop.is_set():
            await self.on_tick(0)  # refreshes the Date header
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.stop.wait(), 1)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `StopSignals` has them


async def serve_http(app: ASGIApp, listener: socket.socket) -> None:
    """Serves until cancelled, and then lets open responses finish for a moment."""
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=SHUTDOWN_S,
    )
    # Connections inherit these. asyncio sets the first only on sockets that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, TCP_USER_TIMEOUT, int(STALL_S * 1000))
    server = _Server(config)
    serving = asyncio.create_task(server.serve(sockets=[]))  # it keeps the Date header, and shuts down
    try:
        with listener:
            await Connections(server).accept(listener)
    finally:
        server.stop.set()
        await serving
