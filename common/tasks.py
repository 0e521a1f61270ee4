"""Running tasks together until one ends, or a signal comes."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

log = logging.getLogger(__name__)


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
