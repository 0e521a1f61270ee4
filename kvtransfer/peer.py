"""One peer's reads: their threads, their connections, and what follows when one fails."""

import logging
import threading
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import msgspec

from kvtransfer.backend import Backend, Connection, Piece, ReadInDoubt, Refused, TransferError, Unavailable
from kvtransfer.doubts import Doubts
from kvtransfer.endpoint import Endpoint
from kvtransfer.health import Health
from kvtransfer.threads import start_thread

log = logging.getLogger(__name__)
THREADS_PER_PEER = 4
TRIES = 5  # on one backend. Mooncake pools four TCP connections, and a try may find only one of them dead.


@dataclass(eq=False)
class _Lease:
    """A connection, which its last user closes. Its route is a user, until a read on it fails."""

    connection: Connection
    users: int = 1


@dataclass(eq=False)
class _Route:
    """A backend that both sides have."""

    rank: int
    backend: Backend
    address: bytes
    lease: _Lease | None = None
    failure: str = ""  # the latest
    connecting: threading.Lock = field(default_factory=threading.Lock)


class Peer:
    """Each peer has its own threads, so a frozen one delays only its own reads.

    They are daemons, as an executor's are not: one may wait for ever, and must not keep the process alive.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        backends: dict[str, Backend],
        doubts: Doubts,
        timeout: float,
        gpu: int | None,
    ) -> None:
        addresses = endpoint.addresses
        shared = [(each, addresses[network]) for network, each in backends.items() if network in addresses]
        if not shared:
            theirs, ours = ", ".join(addresses), ", ".join(backends)
            raise Unavailable(f"no backend in common: the peer has {theirs}, and this side {ours}")
        self.endpoint, self._doubts, self._timeout, self._gpu = endpoint, doubts, timeout, gpu
        self.path: str | None = None
        self._routes = [_Route(rank, *each) for rank, each in enumerate(shared)]
        self._carrier = self._routes[0]  # of the latest read that succeeded
        self._health = Health(len(shared))
        self._lock = threading.Lock()  # never held across a backend's call
        self._queue: SimpleQueue[tuple[list[Piece], Future[None]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._reading: list[Future[None]] = []
        self._alive = 0

    def submit(self, pieces: list[Piece], future: Future[None]) -> None:
        self._queue.put((pieces, future))
        if len(self._threads) < THREADS_PER_PEER:
            self._reading = [each for each in self._reading if not each.done()] + [future]
            if len(self._reading) > len(self._threads):
                self._threads.append(start_thread("kv-read", self._gpu, self._work))

    def report_corrupt(self) -> None:
        with self._lock:
            self._carrier.failure = "its bytes were wrong"
            self._health.corrupted(self._carrier.rank, time.monotonic())

    def close(self) -> None:
        self._alive = len(self._threads)
        for _ in self._threads:
            self._queue.put(None)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while job := self._queue.get():
            pieces, future = job
            try:
                if not pieces or self._carry(pieces, future):
                    future.set_result(None)
            except Exception as error:
                future.set_exception(error)
        with self._lock:
            self._alive -= 1
            last = not self._alive
        for route in self._routes if last else ():
            self._retire(route, route.lease)

    def _carry(self, pieces: list[Piece], future: Future[None]) -> bool:
        """False if the read is in doubt, and then its future is `Doubts`' to end.

        A read that has failed writes no more, so it is safe to repeat: on a new connection, and then on
        the next backend.
        """
        deadline, tries = time.monotonic() + self._timeout, Counter[int]()
        failures: dict[str, Exception] = {}
        while route := self._choose([rank for rank, count in tries.items() if count >= TRIES]):
            began = time.monotonic()
            try:
                lease = self._connect(route)
            except (TransferError, msgspec.DecodeError) as error:
                self._failed(route, began, error, grave=True)
                failures[route.backend.path], tries[route.rank] = error, TRIES
                continue
            try:
                lease.connection.read(pieces)
            except ReadInDoubt as doubt:
                log.warning(
                    "a read over %s is in doubt, and may still write: %s", lease.connection.path, doubt
                )
                self._failed(route, began, doubt, grave=True)
                self._retire(route, lease)
                self._doubts.add(doubt.poll, partial(self._settle, lease, future))
                return False
            except Refused:
                self._release(lease)
                raise
            except Exception as error:
                self._failed(route, began, error, grave=time.monotonic() - began >= self._timeout)
                self._retire(route, lease)
                self._release(lease)
                failures[route.backend.path] = error
                tries[route.rank] += 1
                if time.monotonic() >= deadline:
                    break
            else:
                self._succeeded(route, began, lease.connection.path, repeated=route.rank in tries)
                self._release(lease)
                return True
        raise TransferError("; ".join(f"{path}: {error}" for path, error in failures.items()))

    def _choose(self, spent: list[int]) -> _Route | None:
        with self._lock:
            rank = self._health.choose(time.monotonic(), spent)
        return None if rank is None else self._routes[rank]

    def _failed(self, route: _Route, began: float, error: Exception, *, grave: bool) -> None:
        with self._lock:
            route.failure = str(error)
            self._health.failed(route.rank, began, time.monotonic(), grave=grave)

    def _succeeded(self, route: _Route, began: float, path: str, *, repeated: bool) -> None:
        with self._lock:
            self._health.succeeded(route.rank, began)
            if route.rank > self._carrier.rank:
                causes = (f"{each.backend.path}: {each.failure}" for each in self._routes[: route.rank])
                log.warning("falling back to %s, after %s", path, "; ".join(causes))
            elif route.rank < self._carrier.rank:
                log.warning("back on %s, from %s", path, self.path)
            elif repeated:
                log.warning("connected again over %s, after %s", path, route.failure)
            self._carrier, self.path = route, path

    def _settle(self, lease: _Lease, future: Future[None], error: TransferError | None) -> None:
        self._release(lease)
        if error:
            future.set_exception(error)
        else:
            future.set_result(None)

    def _connect(self, route: _Route) -> _Lease:
        with route.connecting:
            with self._lock:
                if route.lease:
                    route.lease.users += 1
                    return route.lease
            lease = _Lease(route.backend.connect(route.address), users=2)
            with self._lock:
                route.lease, self.path = lease, self.path or lease.connection.path
            return lease

    def _retire(self, route: _Route, lease: _Lease | None) -> None:
        """The next read on this route connects anew."""
        with self._lock:
            if lease is None or route.lease is not lease:
                return
            route.lease = None
        self._release(lease)

    def _release(self, lease: _Lease) -> None:
        with self._lock:
            lease.users -= 1
            if lease.users:
                return
        try:
            lease.connection.close()
        except Exception:  # it must not take a thread, or a read's outcome, with it
            log.exception("a connection over %s did not close", lease.connection.path)
