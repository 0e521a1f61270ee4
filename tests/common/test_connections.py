"""The HTTP server's bounds, on the load balancer's event loop and on a worker's."""

import contextlib
import http.client
import json
import random
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from benchmarks import limits_connections as clients
from common.host import network
from tests.common.http_app import LARGE
from tests.support.processes import eventually

FILES = 256  # of the small server, which leaves it 192 connections
SMALL = {"MAX_HELD_BYTES": 2 << 20, "MAX_PIPELINED_BYTES": 1 << 20, "UNREAD_S": 0.1}
UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n"


def get(path, fields=b""):
    return b"GET %s HTTP/1.1\r\nHost: x\r\n%s\r\n" % (path.encode(), fields)


def post(body, fields=b""):
    return clients.POST + fields + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


def post_chunks(chunks, fields=b"", trailers=b""):
    framed = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
    return clients.POST + fields + CHUNKED + b"\r\n" + framed + b"0\r\n" + trailers + b"\r\n"


class Client:
    def __init__(self, port, data):
        self.socket = socket.create_connection((network.LOOPBACK, port), 30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        with contextlib.suppress(ConnectionError):
            self.socket.sendall(data)

    def close(self):
        self.file.close()
        self.socket.close()

    def reply(self):
        status = int(self.file.readline().split()[1])
        if length := http.client.parse_headers(self.file)["content-length"]:
            return status, self.file.read(int(length))
        body = b""
        while chunk := self.file.read(int(self.file.readline(), 16) + 2)[:-2]:
            body += chunk
        return status, body

    def rest(self):
        """All that comes until the server hangs up."""
        received = b""
        with contextlib.suppress(ConnectionError):
            while data := self.file.read1():
                received += data
        return received

    def has_news(self):
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(0))


class App(contextlib.ExitStack):
    def __init__(self, loop, files=None, **constants):
        super().__init__()
        self.log = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        with network.listen(network.LOOPBACK, 0, "--port") as listener:
            self.port = network.port_of(listener)
            options = {"listener": listener.fileno(), "loop": loop, "files": files, "constants": constants}
            command = [sys.executable, Path(__file__).with_name("http_app.py"), json.dumps(options)]
            process = subprocess.Popen(command, stderr=self.log, pass_fds=[listener.fileno()])
        self.enter_context(process)
        self.callback(process.kill)
        self.process, self.url = psutil.Process(process.pid), f"http://{network.LOOPBACK}:{self.port}"
        self.clients = []
        self.callback(self.hang_up)
        assert self.get("/health") == "ok"

    def connect(self, data=b""):
        self.clients.append(Client(self.port, data))
        return self.clients[-1]

    def hang_up(self):
        while self.clients:
            self.clients.pop().close()

    def get(self, path):
        with contextlib.closing(Client(self.port, get(path))) as client:
            status, body = client.reply()
        assert status == 200
        return json.loads(body)

    def saw(self, event):
        return eventually(lambda: event in self.get("/events"), 20)

    def output(self):
        return Path(self.log.name).read_text()

    def checked(self):
        yield self
        self.hang_up()
        assert self.get("/health") == "ok"
        assert len(self.output().splitlines()) <= 2, self.output()[:3000]


@pytest.fixture(scope="module", params=["uvloop", "asyncio"])
def loop(request):
    return request.param


@pytest.fixture(scope="module")
def usual_app(loop):
    with App(loop) as app:
        yield app


@pytest.fixture(scope="module")
def small_app(loop):
    with App(loop, FILES, **SMALL) as app:
        yield app


@pytest.fixture
def app(usual_app):
    yield from usual_app.checked()


@pytest.fixture
def small(small_app):
    yield from small_app.checked()


def test_requests_that_are_written_and_never_read_take_no_memory(app):
    before, client = app.process.memory_info().rss, app.connect()
    client.socket.settimeout(0.5)
    with contextlib.suppress(TimeoutError):
        for _ in range(50):
            client.socket.sendall(clients.HEALTH * 5000)
    assert app.get("/health") == "ok"
    assert app.process.memory_info().rss - before < 20 << 20


def test_pipelined_requests_are_all_answered_in_order_however_they_are_cut(app):
    draw = random.Random(0)
    bodies = [b"%d" % at + draw.choice([b"", b"\r\n\r\n", b"\n", clients.HEALTH]) for at in range(1000)]
    bodies[500] *= 100_000
    forms = [
        post,
        lambda body: b"\r\n" + post(body, UPGRADE),
        lambda body: post_chunks([body[:1], body[1:] + b"."], UPGRADE),
        lambda body: post_chunks([body + b"."], trailers=b"a: b\r\n"),
    ]
    data, client = b"".join(forms[at % 4](body) for at, body in enumerate(bodies)), app.connect()

    def write():
        for at in range(1000):  # so that a read ends at each place in a request
            client.socket.sendall(data[at : at + 1])
            time.sleep(0.0002)
        client.socket.sendall(data[1000:])

    with ThreadPoolExecutor() as threads:
        threads.submit(write)
        for at, body in enumerate(bodies):
            assert client.reply() == (200, body + b"." * (at % 4 > 1))


def test_a_client_that_has_only_finished_writing_gets_its_quick_answers(app):
    client = app.connect(clients.HEALTH * 50)
    client.socket.shutdown(socket.SHUT_WR)
    assert client.rest().count(b'"ok"') == 50


@pytest.mark.parametrize("size", [0, 8 << 20])
def test_a_handler_hears_its_client_leave_with_requests_pipelined_behind(app, size):
    client = app.connect(get(f"/hold/first{size}") + get("/hold/second") + post(bytes(size)))
    app.saw(f"first{size} started")
    client.close()
    app.saw(f"first{size} left")
    app.get(f"/finish/first{size}")
    assert "second started" not in app.get("/events")


def test_requests_wait_behind_a_slow_one(app):
    client = app.connect(get("/hold/slow") + post(LARGE) + clients.HEALTH)
    app.get("/finish/slow")
    assert [client.reply() for _ in range(3)] == [(200, b"finished"), (200, LARGE), (200, b'"ok"')]


def test_a_bad_request_does_not_cut_off_the_one_before_it(app):
    client = app.connect(get("/hold/good") + b"\x00\r\n\r\n")
    app.get("/finish/good")
    assert [client.reply()[0] for _ in range(2)] == [200, 400]


def test_too_much_behind_a_request_is_dropped_and_the_request_is_still_answered(small):
    client = small.connect(get("/hold/flooded") + clients.HEALTH * 500_000)
    small.get("/finish/flooded")
    assert client.reply() == (200, b"finished")
    assert not client.rest()


def test_pipelines_share_one_bound_and_their_running_requests_are_answered(small):
    crowd = [small.connect(get("/hold/shared") + post(bytes(900_000))) for _ in range(6)]
    eventually(lambda: "limit" in small.output())
    small.get("/finish/shared")
    assert {client.reply() for client in crowd} == {(200, b"finished")}


@pytest.mark.parametrize(
    "opening",
    [b"", clients.HEALTH, clients.HEALTH[:-2], post(b"{}")[:-2], get("/health", CHUNKED)],
    ids=["silent", "kept alive", "half a head", "no body", "an unwanted body"],
)
def test_at_the_limit_on_files_the_oldest_waiting_connections_are_closed(small, opening):
    name = f"answered{len(opening)}"
    answered = small.connect(get(f"/hold/{name}"))
    small.saw(f"{name} started")
    crowd = [small.connect(opening) for _ in range(FILES + 50)]
    assert small.get("/health") == "ok"
    assert crowd[0].rest()[9:12] in (b"503", b"200")
    assert b"503" not in (crowd[-1].file.read1() if crowd[-1].has_news() else b"")
    eventually(lambda: small.process.num_fds() < FILES - 32)
    small.get(f"/finish/{name}")
    assert answered.reply() == (200, b"finished")


def test_a_newcomer_is_refused_when_every_connection_is_being_answered(small):
    asker, crowd = small.connect(), []
    for count in range(1, FILES * 3 // 4):
        crowd.append(small.connect(get("/hold/full")))
        while asker.socket.sendall(get("/events")) or asker.reply()[1].count(b"full started") < count:
            pass
    asker.socket.sendall(get("/hold/full"))
    eventually(lambda: small.connect(clients.HEALTH).reply()[0] == 503, 20)
    assert not any(client.has_news() for client in crowd)
    small.hang_up()
    eventually(lambda: small.connect(clients.HEALTH).reply()[0] == 200)


def test_unfinished_heads_share_one_bound_that_spares_idle_connections(small):
    idle = small.connect(get("/health", b"Cookie: %s\r\n" % (b"c" * 60_000)))
    assert idle.reply()[0] == 200
    crowd = [small.connect(clients.HEALTH[:-2] + b"a: bc\r\n" * 900) for _ in range(40)]
    eventually(lambda: sum(client.has_news() for client in crowd) >= 25, 20)
    assert {client.reply()[0] for client in crowd if client.has_news()} == {503}
    idle.socket.sendall(clients.HEALTH)
    assert idle.reply()[0] == 200


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (get("/health", b"Authorization: %s\r\n" % (b"t" * 64_000)), 200),
        (get("/health", b"a: bc\r\n" * 999), 200),
        (get("/health", b"a: bc\r\n" * 9000)[:-2], 400),
        (get("/health", b"Cookie: %s\r\n" % (b"c" * 66_000)), 400),
        (post_chunks([b"x"], trailers=b"a: bc\r\n" * 20_000), 400),
        (b"\r\n" * 40_000, 400),
        (b"CONNECT x:1 HTTP/1.1\r\n\r\n", 400),
        (post(b"x", UPGRADE + CHUNKED), 400),
    ],
    ids=["token", "fields", "too many", "too long", "trailers", "blank lines", "a tunnel", "two framings"],
)
def test_the_limits_on_one_head(app, request_, status):
    assert app.connect(request_).reply()[0] == status


def test_a_burst_of_large_requests_is_not_taken_for_unfinished_ones(small):
    small.process.suspend()
    crowd, body = [small.connect() for _ in range(100)], bytes(60_000)
    for client in crowd:
        client.socket.sendall(post(body))
    small.process.resume()
    assert {client.reply() for client in crowd} == {(200, body)}


def test_costly_handlers_leave_the_event_loop_to_others_in_between(app):
    crowd = [app.connect(clients.HEALTH) for _ in range(30)]
    assert {client.reply()[0] for client in crowd} == {200}
    for client in crowd:
        client.socket.sendall(get("/costly"))
    assert {client.reply() for client in crowd} == {(200, b"1")}


def test_a_body_that_nobody_reads_is_skipped_and_one_in_single_bytes_is_whole(app):
    unwanted = get("/health", b"Content-Length: %d\r\n" % len(LARGE)) + LARGE
    client = app.connect(unwanted + post_chunks([b"x"] * 100_000))
    assert [client.reply(), client.reply()] == [(200, b'"ok"'), (200, b"x" * 100_000)]


def test_large_replies_that_nobody_reads_are_not_copied(app):
    before = app.process.memory_info().rss
    crowd = [app.connect(get("/large")) for _ in range(12)]
    eventually(lambda: all(client.has_news() for client in crowd))
    assert app.get("/health") == "ok"
    assert app.process.memory_info().rss - before < 20 << 20
    assert crowd[0].reply() == (200, LARGE)


def test_unread_replies_share_the_bound_on_memory(small):
    eventually(lambda: small.process.num_fds() < 30)
    crowd = [small.connect(get("/large")) for _ in range(40)]
    eventually(lambda: all(client.has_news() for client in crowd))
    eventually(lambda: small.process.num_fds() < 30, 20)


def test_a_stream_that_nobody_reads_gives_way_at_the_limit(small):
    small.connect(get("/hold/unread?stream=1"))

    def pushed_out():
        crowd = [Client(small.port, b"") for _ in range(FILES)]
        left = "unread left" in small.get("/events")
        for client in crowd:
            client.close()
        return left

    eventually(pushed_out, 20)


def test_a_stream_that_nobody_reads_ends_in_time(loop):
    with App(loop, STALL_S=0.5) as app:
        app.connect(get("/hold/stalled?stream=1") + clients.HEALTH)
        app.saw("stalled left")
        assert not app.output()


def test_bad_requests_are_not_logged(app):
    assert {app.connect(b"\x16\x03\x01").reply()[0] for _ in range(20)} == {400}
    assert app.connect(get("/health", b"Connection: Upgrade\r\nUpgrade: websocket\r\n")).reply()[0] == 200
    assert not app.output()


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("flags", [[], ["-H", "Transfer-Encoding: chunked"], ["-H", "Expect: 100-continue"]])
def test_curl_offers_http2_and_is_served_twice_on_one_connection(app, flags):
    url, written = f"{app.url}/v1/completions", " %{http_version} %{num_connects}\n"
    command = ["curl", "-sS", "--noproxy", "*", "--http2", *flags, "-d", "body", "-w", written, url, url]
    assert subprocess.check_output(command, text=True, timeout=30) == "body 1.1 1\nbody 1.1 0\n"


def test_the_benchmarks_client_says_what_it_got(small):
    assert clients.unfinished_heads(network.LOOPBACK, small.port, 1).endswith("; /health 200")
