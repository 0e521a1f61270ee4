"""Reads over plain sockets. It needs nothing installed.

A connection begins with a nonce from each end, and each end's proof that it has the secret. A request is
the source's instance id, a count, and that many (offset, size) pairs. The reply is one status byte and then
the bytes. Only the reader's own thread writes to its buffer, so it always knows when a read has ended.
"""

import contextlib
import hmac
import secrets
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import msgspec

from kvtransfer.backend import Options, Piece, Refused, TransferError, Unavailable
from kvtransfer.buffers import Buffer
from kvtransfer.threads import start_thread

HEADER = struct.Struct("<32sI")
RANGE = struct.Struct("<QQ")
MAX_RANGES = 1 << 16  # in one request
NONCE_BYTES = PROOF_BYTES = 32
MAX_STRANGERS = 256  # connections that have proved nothing yet
OK, WRONG_INSTANCE, OUT_OF_BOUNDS, WRONG_SECRET, WITHHELD = (bytes([code]) for code in range(5))
REFUSALS = {
    WRONG_INSTANCE: "the peer has restarted",
    OUT_OF_BOUNDS: "a range lies outside the peer's buffer",
    WRONG_SECRET: "the peer has another secret",
    WITHHELD: "the peer does not offer those bytes",
}


class Address(msgspec.Struct):
    host: str
    port: int
    instance: bytes


class TcpBackend:
    path, network = "tcp", ""

    def __init__(self, buffer: Buffer, options: Options) -> None:
        self._buffer, self._options, self._instance = buffer, options, options.instance.encode()
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        try:
            self._listener = socket.create_server((options.host, options.port), family=family)
        except OSError as error:
            raise Unavailable(f"cannot listen: {error.strerror}. Choose another host or port.") from None
        self._served: set[socket.socket] = set()
        self._strangers: deque[socket.socket] = deque()
        port = self._listener.getsockname()[1]
        self.address = msgspec.msgpack.encode(Address(options.advertise_host, port, self._instance))
        start_thread("tcp-accept", None, self._accept)

    def connect(self, address: bytes) -> "TcpConnection":
        return TcpConnection(msgspec.msgpack.decode(address, type=Address), self._buffer, self._options)

    def close(self) -> None:
        for connection in [self._listener, *self._served]:
            _hang_up(connection)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # closed, or out of descriptors for now
                time.sleep(0.1)
                continue
            self._served.add(connection)
            self._strangers.append(connection)
            if len(self._strangers) > MAX_STRANGERS:  # the oldest goes, so idle ones cannot shut peers out
                _hang_up(self._strangers.popleft())
            start_thread("tcp-serve", self._buffer.gpu, partial(self._serve, connection))

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            try:
                self._challenge(connection)
            finally:
                with contextlib.suppress(ValueError):
                    self._strangers.remove(connection)
            configure(connection, self._options.timeout, socket.SO_SNDTIMEO)
            while self._answer(connection):
                pass
        self._served.discard(connection)

    def _challenge(self, connection: socket.socket) -> None:
        """The reader goes first, so a stranger gets nothing to test guesses against."""
        connection.settimeout(self._options.timeout)
        connection.sendall(ours := secrets.token_bytes(NONCE_BYTES))
        nonces, secret = ours + _receive(connection, NONCE_BYTES), self._options.secret
        if not hmac.compare_digest(_receive(connection, PROOF_BYTES), _proof(secret, b"reader", nonces)):
            connection.sendall(WRONG_SECRET)
            raise ConnectionError
        connection.sendall(OK + _proof(secret, b"source", nonces))

    def _answer(self, connection: socket.socket) -> bool:
        instance, count = HEADER.unpack(_receive(connection, HEADER.size))
        if count > MAX_RANGES:
            return False
        ranges = list(RANGE.iter_unpack(_receive(connection, count * RANGE.size)))
        if not secrets.compare_digest(instance, self._instance):
            connection.sendall(WRONG_INSTANCE)
            return False
        if any(offset + size > self._buffer.size for offset, size in ranges):
            connection.sendall(OUT_OF_BOUNDS)
            return False
        if self._options.may_serve and not self._options.may_serve(ranges):
            connection.sendall(WITHHELD)
            return False
        connection.sendall(OK)
        for views in self._buffer.outgoing(ranges):
            _move(connection.sendmsg, views)
        return True


class TcpConnection:
    """Has a socket for each read that runs at once."""

    path = "tcp"

    def __init__(self, peer: Address, buffer: Buffer, options: Options) -> None:
        self._peer, self._buffer, self._timeout, self._secret = peer, buffer, options.timeout, options.secret
        self._idle: deque[socket.socket] = deque()

    def read(self, pieces: list[Piece]) -> None:
        connection = None
        try:
            connection = self._take()
            for first in range(0, len(pieces), MAX_RANGES):
                self._request(connection, pieces[first : first + MAX_RANGES])
        except (OSError, UnicodeError, Refused) as error:
            if connection:
                connection.close()
            silent = isinstance(error, BlockingIOError | TimeoutError)
            cause = f"silent for {self._timeout:g} s" if silent else error
            kind = Refused if isinstance(error, Refused) else TransferError
            raise kind(f"{self._peer.host}:{self._peer.port}: {cause}") from None
        self._idle.append(connection)

    def close(self) -> None:
        for connection in self._idle:
            connection.close()

    def _take(self) -> socket.socket:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        connection = socket.create_connection((self._peer.host, self._peer.port), self._timeout)
        with contextlib.ExitStack() as undo:
            undo.callback(connection.close)
            configure(connection, self._timeout, socket.SO_SNDTIMEO, socket.SO_RCVTIMEO)
            ours = secrets.token_bytes(NONCE_BYTES)
            nonces = bytes(_receive(connection, NONCE_BYTES)) + ours
            connection.sendall(ours + _proof(self._secret, b"reader", nonces))
            _expect_ok(connection)
            proof = _receive(connection, PROOF_BYTES)
            if not hmac.compare_digest(proof, _proof(self._secret, b"source", nonces)):
                raise ConnectionError(REFUSALS[WRONG_SECRET])
            undo.pop_all()
        return connection

    def _request(self, connection: socket.socket, pieces: list[Piece]) -> None:
        ranges = (RANGE.pack(piece.remote, piece.size) for piece in pieces)
        connection.sendall(b"".join([HEADER.pack(self._peer.instance, len(pieces)), *ranges]))
        _expect_ok(connection)
        for views in self._buffer.incoming([(piece.local, piece.size) for piece in pieces]):
            _fill(connection, views)


def _proof(secret: bytes, end: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, end + nonces, "sha256")


def _expect_ok(connection: socket.socket) -> None:
    if (status := bytes(_receive(connection, 1))) != OK:
        # Those two find fault with the request, and not with the connection.
        kind = Refused if status in (OUT_OF_BOUNDS, WITHHELD) else ConnectionError
        raise kind(REFUSALS.get(status, "the peer speaks another protocol"))


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def configure(connection: socket.socket, timeout: float, *timed: int) -> None:
    # The kernel's time-outs, unlike Python's, let one call carry many pages without taking the GIL back.
    connection.setblocking(True)
    timeval = struct.pack("ll", *divmod(int(timeout * 1e6), 10**6))
    for option in timed:
        connection.setsockopt(socket.SOL_SOCKET, option, timeval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _receive(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    _fill(connection, [memoryview(data)])
    return data


def _fill(connection: socket.socket, views: list[memoryview]) -> None:
    _move(lambda rest: connection.recvmsg_into(rest, 0, socket.MSG_WAITALL)[0], views)


def _move(call: Callable[[list[memoryview]], int], views: list[memoryview]) -> None:
    """Repeats a scatter or gather call until it has carried every byte."""
    views = [view for view in views if view]
    while views:
        carried, done = call(views), 0
        if not carried:
            raise ConnectionError("the peer closed the connection")
        while done < len(views) and carried >= len(views[done]):
            carried -= len(views[done])
            done += 1
        del views[:done]
        if carried:
            views[0] = views[0][carried:]
