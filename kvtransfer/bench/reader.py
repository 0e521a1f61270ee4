"""The side that reads, times and checks."""

import contextlib
import ctypes
import secrets
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import NamedTuple, cast

import msgspec
import numpy as np

from kvtransfer import Piece, TransferError, Unavailable, pieces
from kvtransfer.bench import session
from kvtransfer.bench.session import Blast, Channel, Cpu, Open, Opened, Refused, Side
from kvtransfer.registry import is_rdma

CASE_S = 1.0  # after which a case stops short of its rounds
MIN_ROUNDS = 3
READ_TIMEOUT_S = 100.0
MAX_PAGES = 1 << 20
LOCAL_PATHS = ("shm", "shm/cuda-ipc", "nixl/cma", "nixl/local")


class Case(NamedTuple):
    page_bytes: int
    pages: int  # in one read
    concurrency: int

    @property
    def size(self) -> int:
        return self.page_bytes * self.pages * self.concurrency


class Result(msgspec.Struct):
    backend: str
    path: str
    device: str
    cards: list[str]
    page_bytes: int
    total_bytes: int  # of one read
    concurrency: int
    rounds: int
    gb_per_s: float
    limit: str
    limit_gb_per_s: float
    p50_ms: float
    p99_ms: float
    reader_cores: float
    source_cores: float
    verified: bool


class Round(NamedTuple):
    latencies: list[float]
    reader_cpu: float
    source_cpu: float
    correct: bool


def spawn_source(connection: socket.socket, side: Side) -> "subprocess.Popen[bytes]":
    """Each session gets a process, since the libraries keep state that cannot be undone."""
    with connection:
        arguments = [str(connection.fileno()), msgspec.json.encode(side).decode()]
        command = [sys.executable, "-P", "-m", "kvtransfer.bench.source", *arguments]
        return subprocess.Popen(command, pass_fds=[connection.fileno()], stdin=subprocess.DEVNULL)


@contextlib.contextmanager
def local_source(side: Side) -> Iterator[socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = socket.create_connection(listener.getsockname())
        source = spawn_source(listener.accept()[0], side)
    try:
        with connection:
            yield connection
    finally:
        source.kill()
        source.wait()


class Reader:
    """One backend against one source. Raises Unavailable if either side lacks that backend."""

    def __init__(self, connection: socket.socket, side: Side, backend: str, size: int) -> None:
        self._channel, self._side, self._backend = Channel(connection), side, backend
        self.buffer = side.allocate(size, backend)
        self.transport = side.transport(self.buffer, backend, self._channel)
        seed = secrets.randbits(64)
        self._channel.send(Open(session.VERSION, backend, size, seed))
        reply = self._channel.receive(Opened | Refused)
        if isinstance(reply, Refused):
            self.transport.close()
            raise Unavailable(f"at the source, {reply.reason}")
        self.peer: bytes = reply.endpoint
        session.check_room(4 * size)
        self._theirs = session.pattern(size, seed)

    def measure(self, case: Case, rounds: int) -> Result:
        # Scattered on both sides, as in a pool that has been in use for a while.
        rng, count = np.random.default_rng(0), case.pages * case.concurrency
        remote, local = rng.permutation(count), rng.permutation(count)
        wanted = np.empty((count, case.page_bytes), np.uint8)
        wanted[local] = self._theirs[: case.size].reshape(count, -1)[remote]
        expected = session.on_device_of(self.buffer, wanted.reshape(-1))
        remotes, locals_ = (pages.reshape(case.concurrency, -1).tolist() for pages in (remote, local))
        reads = [pieces(theirs, ours, case.page_bytes) for theirs, ours in zip(remotes, locals_, strict=True)]
        warm_up = self._round(reads, expected)
        path = self.transport.path(self.peer) or self._backend
        limit, time_limit = self.limit(path, case.size)
        timed: list[Round] = []
        limits, deadline = [], time.monotonic() + CASE_S
        while len(timed) < min(rounds, MIN_ROUNDS) or (len(timed) < rounds and time.monotonic() < deadline):
            # In turns, so that a noisy moment hits both.
            limits.append(time_limit())
            timed.append(self._round(reads, expected))
        seconds = [max(each.latencies) for each in timed]
        p50, p99 = np.percentile([latency for each in timed for latency in each.latencies], [50, 99]) * 1e3
        return Result(
            backend=self._backend,
            path=path,
            device=self._side.device,
            cards=[card.name for card in self.transport.cards] if is_rdma(path) else [],
            page_bytes=case.page_bytes,
            total_bytes=case.page_bytes * case.pages,
            concurrency=case.concurrency,
            rounds=len(timed),
            gb_per_s=case.size / statistics.median(seconds) / 1e9,
            limit=limit,
            limit_gb_per_s=case.size / statistics.median(limits) / 1e9,
            p50_ms=float(p50),
            p99_ms=float(p99),
            reader_cores=sum(each.reader_cpu for each in timed) / sum(seconds),
            source_cores=sum(each.source_cpu for each in timed) / sum(seconds),
            verified=all(each.correct for each in [warm_up, *timed]),
        )

    def _round(self, reads: list[list[Piece]], expected: np.ndarray) -> Round:
        session.overwrite(self.buffer, len(expected), 0)
        source_cpu, reader_cpu, ends = self._source_cpu(), time.process_time(), []
        start = time.perf_counter()
        futures = [self.transport.read(self.peer, read) for read in reads]
        for future in futures:
            future.add_done_callback(lambda _: ends.append(time.perf_counter()))
        if wait(futures, READ_TIMEOUT_S).not_done:
            raise TransferError(f"a read did not end within {READ_TIMEOUT_S:g} s")
        ends += [time.perf_counter()] * (len(futures) - len(ends))  # a callback can run just after the wait
        reader_cpu, source_cpu = time.process_time() - reader_cpu, self._source_cpu() - source_cpu
        for future in futures:
            future.result()
        correct = bool((self.buffer.array[: len(expected)] == expected).all())
        return Round([end - start for end in sorted(ends)[: len(futures)]], reader_cpu, source_cpu, correct)

    def _source_cpu(self) -> float:
        self._channel.send(Cpu())
        return cast(Cpu, self._channel.receive(Cpu)).seconds

    def limit(self, path: str, size: int) -> tuple[str, Callable[[], float]]:
        """What bounds this path, and a call that gives its seconds for `size` bytes."""
        if is_rdma(path) and (gigabits := sum(card.gigabits for card in self.transport.cards)):
            return "link rate", lambda: size * 8 / (gigabits * 1e9)
        target = self.buffer.array[:size] if self.buffer.gpu is None else np.ones(size, np.uint8)
        theirs = session.on_device_of(self.buffer, self._theirs[:size])

        def blast() -> None:
            self._channel.send(Blast(size))
            self._channel.fill(target.data)

        def memcpy() -> None:
            if self.buffer.gpu is None:
                ctypes.memmove(self.buffer.address, theirs.ctypes.data, size)
            else:
                session.overwrite(self.buffer, size, theirs)

        name, copy = ("memcpy", memcpy) if path in LOCAL_PATHS else ("plain socket", blast)

        def timed() -> float:
            session.overwrite(self.buffer, size, 0)
            start = time.perf_counter()
            copy()
            return time.perf_counter() - start

        return name, timed
