"""Clients that hold connections, or write without reading. Each says in a few words what it got.

Give them only a server that you started. `times` multiplies the load.
"""

import contextlib
import http.client
import json
import resource
import selectors
import socket
import time
from collections import Counter, deque
from collections.abc import Iterator

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
POST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
TIMEOUT_S = 30
HOLD_S = 1  # for which a load stays before the server is asked how it is
WRITE_S = 3  # for which a client writes without end
MOST_SOCKETS = 12_000  # more than a server keeps, and fewer than there are ports


def _health(host: str, port: int) -> str:
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=TIMEOUT_S)) as connection:
        try:
            connection.request("GET", "/health")
            return f"/health {connection.getresponse().status}"
        except (OSError, http.client.HTTPException) as error:
            return f"/health failed ({type(error).__name__})"


def _fate(connection: socket.socket) -> str:
    try:
        start = connection.recv(12)
    except BlockingIOError:
        return "kept"
    except OSError:
        return "closed"
    return f"got {start[9:].decode(errors='replace')}" if start else "closed"


class _Crowd:
    """Many connections, of which the oldest are let go if this process could not keep them all."""

    def __init__(self, host: str, port: int) -> None:
        self._address = host, port
        self.sockets: deque[socket.socket] = deque()
        self._fates: Counter[str] = Counter()
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        self._most = min(MOST_SOCKETS, hard * 7 // 8)

    def open(self, count: int, opening: bytes) -> None:
        for _ in range(count):
            if len(self.sockets) == self._most:
                self._let_go()
            try:
                connection = socket.create_connection(self._address, TIMEOUT_S)
            except OSError:
                self._fates["could not connect, and gave up"] += 1
                return
            self.sockets.append(connection)
            connection.setblocking(False)
            with contextlib.suppress(OSError):
                connection.send(opening)

    def write(self, data: bytes, seconds: float) -> int:
        """Repeats it on every connection that takes more, and counts the bytes."""
        sent, deadline, view = 0, time.monotonic() + seconds, memoryview(data)
        with selectors.DefaultSelector() as selector:
            offsets = dict.fromkeys(self.sockets, 0)
            for connection in self.sockets:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 << 10)
                selector.register(connection, selectors.EVENT_WRITE, connection)
            while selector.get_map() and time.monotonic() < deadline:
                for key, _ in selector.select(0.1):
                    try:
                        count = key.data.send(view[offsets[key.data] :])
                    except BlockingIOError:
                        continue
                    except OSError:
                        selector.unregister(key.data)
                        continue
                    offsets[key.data] = (offsets[key.data] + count) % len(data)
                    sent += count
        return sent

    def report(self, hold_s: float = HOLD_S) -> str:
        time.sleep(hold_s)
        health = _health(*self._address)
        self.close()
        return ", ".join(f"{count:,} {fate}" for fate, count in self._fates.most_common()) + f"; {health}"

    def close(self) -> None:
        while self.sockets:
            self._let_go()

    def _let_go(self) -> None:
        with self.sockets.popleft() as connection:
            self._fates[_fate(connection)] += 1


@contextlib.contextmanager
def _crowd(host: str, port: int, count: int, opening: bytes = b"") -> Iterator[_Crowd]:
    with contextlib.closing(_Crowd(host, port)) as crowd:
        crowd.open(count, opening)
        yield crowd


def _hold(host: str, port: int, count: int, opening: bytes = b"") -> str:
    with _crowd(host, port, count, opening) as crowd:
        return crowd.report()


def _pour(host: str, port: int, count: int, opening: bytes, unit: bytes, seconds: float = WRITE_S) -> str:
    with _crowd(host, port, count, opening) as crowd:
        sent = crowd.write(unit * ((64 << 10) // len(unit)), seconds)
        return f"{sent / 1e6:,.1f} MB sent; {crowd.report(0)}"


def _completion(**fields: object) -> bytes:
    body = json.dumps({"prompt": [1], "ignore_eos": True} | fields).encode()
    return POST + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


def endless_pipeline(host: str, port: int, times: int) -> str:
    """`GET /health` without end on one connection, never read."""
    return _pour(host, port, 1, b"", HEALTH, WRITE_S * times)


def many_endless_pipelines(host: str, port: int, times: int) -> str:
    return _pour(host, port, 300 * times, b"", HEALTH)


def many_scrapes(host: str, port: int, times: int) -> str:
    """The same with `/metrics`, which needs no key either and costs far more."""
    return _pour(host, port, 300 * times, b"", HEALTH.replace(b"health", b"metrics"))


def unfinished_heads(host: str, port: int, times: int) -> str:
    return _hold(host, port, 300 * times, HEALTH[:-2] + b"a: bc\r\n" * 9000)


def full_heads(host: str, port: int, times: int) -> str:
    """Unfinished too, and just within the limits on one head."""
    return _hold(host, port, 1000 * times, HEALTH[:-2] + b"ab: %s\r\n" % (b"c" * 58) * 990)


def idle_connections(host: str, port: int, times: int) -> str:
    return _hold(host, port, 4200 * times)


def heads_without_bodies(host: str, port: int, times: int) -> str:
    return _hold(host, port, 1024 * times, POST + b"Content-Length: 100\r\n\r\n")


def unwanted_bodies(host: str, port: int, times: int) -> str:
    """To a route that never reads one."""
    return _pour(host, port, 30 * times, HEALTH[:-2] + b"Content-Length: 1000000000000\r\n\r\n", b"x")


def one_byte_chunks(host: str, port: int, times: int) -> str:
    return _pour(host, port, 30 * times, POST + b"Transfer-Encoding: chunked\r\n\r\n", b"1\r\n \r\n")


def unread_replies(host: str, port: int, times: int, path: str = "/openapi.json") -> str:
    """A worker's large reply is at `/tokenizer`."""
    with _crowd(host, port, 100 * times, f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode() * 50) as crowd:
        return crowd.report(hold_s=5)


def bad_requests(host: str, port: int, times: int) -> str:
    return _hold(host, port, 1000 * times, b"\x16\x03\x01 not HTTP\r\n\r\n")


def abandoned_pipelines(host: str, port: int, times: int) -> str:
    """Long completions, each with another behind it, whose clients leave. The workers should then be idle."""
    return _hold(host, port, times, _completion(max_tokens=4000) * 2)


CLIENTS = [
    endless_pipeline,
    many_endless_pipelines,
    many_scrapes,
    unfinished_heads,
    full_heads,
    idle_connections,
    heads_without_bodies,
    unwanted_bodies,
    one_byte_chunks,
    unread_replies,
    bad_requests,
    abandoned_pipelines,
]
