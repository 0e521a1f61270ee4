"""More work than there is room for, and clients that dawdle."""

import contextlib
import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from common.http.server import KEEP_ALIVE_S
from tests.support.models import assert_greedy
from tests.support.processes import Server, eventually

QUEUE = 3


@pytest.fixture(scope="module")
def pair(tiny):
    flags = "--max-running-requests", 2, "--max-queued-requests", QUEUE, "--disaggregate", "always"
    with Server("up", "--model", tiny, *flags) as server:
        yield server.ready()


def test_excess_gets_a_429_before_any_prefill_and_the_queued_finish(pair, tiny):
    with contextlib.ExitStack() as running, contextlib.ExitStack() as waiting:
        for _ in range(2):
            events = running.enter_context(pair.stream([1], 30_000))
            next(events), next(events)
        queued = [waiting.enter_context(pair.stream([2] * 5, 9)) for _ in range(QUEUE)]
        for _ in range(20):
            refused = pair.http.post("/v1/completions", json={"prompt": [3] * 100, "stream": True})
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        running.close()
        for events in queued:
            assert_greedy(tiny, [2] * 5, [event["choices"][0]["token_ids"][0] for event in events])
    assert pair.idle()[0]["prompt_tokens_computed"] == 2 + 5 * QUEUE
    assert pair.metrics()["kvbaton_requests_total", "overloaded"] == 20


def test_a_client_that_stops_reading_holds_up_nobody_and_keeps_no_pages(pair, tiny):
    body = json.dumps({"prompt": [1], "max_tokens": 3000, "stream": True})
    before = pair.idle()[1]["tokens_generated"]
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", pair.port))
        stalled.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert_greedy(tiny, [4], pair.tokens([4], 200))
        eventually(lambda: pair.cluster()["workers"][1]["tokens_generated"] == before + 2999 + 199)
        assert pair.idle()[1]["pages"]["in_use"] == 0


def test_an_idle_connection_can_be_used_again(pair):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", pair.port)) as connection:
        for pause in (6, 0):  # servers commonly hang up after 5 s
            connection.request("GET", "/health")
            assert connection.getresponse().read()
            time.sleep(pause)
    assert KEEP_ALIVE_S > 60


def test_short_requests_pass_a_huge_prompt_that_is_being_tokenized(smollm, tiny, tmp_path):
    config = json.loads((tiny / "config.json").read_text()) | {"vocab_size": 49152}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**17}))
    (tmp_path / "tokenizer.json").symlink_to(smollm / "tokenizer.json")
    with (
        Server("up", "--model", tmp_path, "--load-format", "dummy", "--prefill", 0) as server,
        ThreadPoolExecutor() as threads,
    ):
        server.ready().tokens("warm", 1)
        huge = threads.submit(server.http.post, "/tokenize", json={"prompt": "a b c d " * 300_000})
        eventually(lambda: server.cluster()["queued"])
        passed = 0
        while not huge.done():
            passed += len(server.tokens("short", 1))
        assert huge.result().json()["count"] == 1_200_001
        assert passed > 5
