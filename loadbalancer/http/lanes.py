"""The threads that keep a request's work off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from loadbalancer.budget import Budget

T = TypeVar("T")
# Apart, so that a short prompt never waits behind huge ones or behind grammars, nor a reply behind any.
Lane = Literal["quick", "large", "grammar", "reply"]
# Those with grammars mostly wait for the compiler, which they share grammar by grammar.
WIDTHS: dict[Lane, int] = {"quick": 4, "large": 2, "grammar": 8, "reply": 1}


class Lanes:
    def __init__(self) -> None:
        # Requests wait here and not in the pool's queue, which would keep the bodies of those that left.
        self.turns = {lane: asyncio.Semaphore(width) for lane, width in WIDTHS.items()}
        # A large body holds the GIL, so two at once only stall the loop longer.
        self.unpacking = asyncio.Lock()
        self._threads = ThreadPoolExecutor(sum(WIDTHS.values()), "request")

    async def run(self, work: Callable[[], T], budget: Budget) -> T:
        """For one who has a turn. Even when cancelled, it ends only once the thread is free."""
        running = asyncio.get_running_loop().run_in_executor(self._threads, budget.run, work)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            budget.abandoned = True
            await asyncio.gather(running, return_exceptions=True)
            raise
        finally:
            del running  # its exception's traceback has this frame, and the cycle would keep the body
