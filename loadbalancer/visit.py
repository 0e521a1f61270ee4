"""One request that has a body: its memory, its budget, and work that stops when its client leaves."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any, Self, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from common.serving import race
from loadbalancer.budget import Budget, reckon_json
from loadbalancer.errors import ApiError, overloaded
from loadbalancer.lanes import Lane, Lanes
from loadbalancer.memory import Memory, Stage

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
LARGE_BODY_BYTES = 256 << 10
SMALL_BODY_BYTES = 8 << 10  # parsing that takes less than handing it to a thread
BODY_TIMEOUT_S = 60


class Left(ApiError):
    def __init__(self) -> None:
        super().__init__(408, "the client left before its answer")


class Visit:
    def __init__(self, http: Request, memory: Memory, lanes: Lanes, moved: Callable[["Visit"], None]) -> None:
        """`moved` is told when its stage changes, and may refuse it."""
        self._http, self._memory, self._lanes, self._moved = http, memory, lanes, moved
        self._evicted, self._arrived = asyncio.Event(), asyncio.Event()
        self.budget, self.holder = Budget(), memory.enter(self._evicted.set)
        self.body = b""  # kept for as long as the request may have to be read again
        self._in_lane = False

    async def serve(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs it for as long as the client listens, and there is memory for it. Raises ApiError if not."""
        result: T = await race(work, self._until_left(), self._until_evicted())
        return result

    def enter(self, stage: Stage) -> None:
        self.holder.stage = stage
        self._moved(self)

    @contextlib.asynccontextmanager
    async def parsed(self, parse: Callable[[bytes], T]) -> AsyncIterator[T]:
        """A large body keeps its turn throughout the block, so that few are unpacked at once."""
        if not self._arrived.is_set():
            await self._read()
        body = self.body
        self.enter(Stage.WAITING)
        async with self._turn("large") if len(body) > LARGE_BODY_BYTES else contextlib.nullcontext():
            if len(body) <= SMALL_BODY_BYTES:
                self.holder.hold("request", reckon_json(body, self.budget))
                request = parse(body)
            else:
                size = await self.off_loop(partial(reckon_json, body, self.budget))
                await self.hold("request", size)
                request = await self.off_loop(partial(parse, body))
            yield request

    def again(self) -> Self:
        self.budget = Budget()
        return self

    def forget_body(self) -> None:
        self.body = b""
        self.holder.hold("body", 0)

    async def hold(self, purpose: str, size: int) -> None:
        """Returns only if there is room."""
        self.holder.hold(purpose, size)
        if self._evicted.is_set():
            await self._until_evicted()

    async def off_loop(self, work: Callable[[], T], lane: Lane = "quick") -> T:
        async with contextlib.nullcontext() if self._in_lane else self._turn(lane):
            return await self._lanes.run(work, self.budget)

    @contextlib.asynccontextmanager
    async def _turn(self, lane: Lane) -> AsyncIterator[None]:
        async with self._lanes.turns[lane]:
            self._in_lane = True
            try:
                yield
            finally:
                self._in_lane = False

    async def _read(self) -> None:
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for chunk in self._http.stream():
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        raise ApiError(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB. Send less.")
                    await self.hold("body", len(body))
            self.body = bytes(body)
            self._arrived.set()
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_TIMEOUT_S} s") from None
        except ClientDisconnect:
            raise Left from None
        finally:
            body.clear()

    async def _until_left(self) -> None:
        await self._arrived.wait()
        while (await self._http.receive())["type"] != "http.disconnect":
            pass
        raise Left

    async def _until_evicted(self) -> None:
        await self._evicted.wait()
        raise overloaded(
            f"requests hold all {self._memory.limit >> 20} MiB of this load balancer's --request-memory, "
            f"and this one has {self.holder.bytes / 2**20:.1f} MiB"
        )
