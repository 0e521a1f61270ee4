"""Running an HTTP server and its companions until one ends, or a signal comes."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

import uvicorn
from fastapi import FastAPI

from common.http.connections import DIRECT_SEND as DIRECT_SEND
from common.http.connections import Connections

log = logging.getLogger(__name__)

STALL_S = 60  # for which a client may leave what we send unread
KEEP_ALIVE_S = 620  # longer than clients and cloud proxies keep an idle connection, so they close first
SHUTDOWN_S = 2
UNSENT_BYTES = (
    128 << 10
)  # that the kernel keeps for a client that does not read, where it would keep megabytes


async def race(*coroutines: Coroutine[Any, Any, Any]) -> Any:
    """The result, or the exception, of the first to end. The others are cancelled and waited for."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Background:
    """Tasks that last no longer than `watch`. Unlike a TaskGroup, it does not wait for them to end."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._failures: asyncio.Queue[BaseException] = asyncio.Queue()

    def start(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def watch(self) -> None:
        """Raises what the first to fail did."""
        try:
            raise await self._failures.get()
        finally:
            for task in self._tasks:
                task.cancel()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._failures.put_nowait(error)


class StopSignals:
    """Catches SIGINT and SIGTERM. Make it before the process starts a child or says that it listens."""

    def __init__(self) -> None:
        self._interrupted, self._terminated = asyncio.Event(), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, self._interrupted.set)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._terminated.set)

    async def wait(self, drain: Callable[[], Awaitable[None]], timeout: float) -> None:
        """Returns at once on SIGINT. On SIGTERM it first gives `drain` that many seconds."""

        async def drained() -> None:
            await self._terminated.wait()
            try:
                await asyncio.wait_for(drain(), timeout)
            except TimeoutError:
                log.warning("stopping with work left, after --drain-timeout of %g s", timeout)

        await race(self._interrupted.wait(), drained())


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


async def serve_http(app: FastAPI, listener: socket.socket) -> None:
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
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALL_S * 1000))
    server = _Server(config)
    serving = asyncio.create_task(server.serve(sockets=[]))  # it keeps the Date header, and shuts down
    try:
        with listener:
            await Connections(server).accept(listener)
    finally:
        server.stop.set()
        await serving
