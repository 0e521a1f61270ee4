"""Clients whose requests ask for too much, or for the most that users bring. Each says what it got.

Give them only a server that you started. `times` is how many such clients come at once.
"""

import contextlib
import functools
import http.client
import json
import random
import socket
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Client = Callable[[str, int, int], str]
TIMEOUT_S = 300
MIB = 1 << 20
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"


def _encoded(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _outcome(host: str, port: int, route: str, body: bytes) -> str:
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=TIMEOUT_S)) as connection:
        with contextlib.suppress(ConnectionError):  # a refusal can come before the body has all gone
            connection.request("POST", route, body)
        try:
            reply = connection.getresponse()
            if reply.status == 200:
                return f"200 ({sum(map(len, iter(lambda: reply.read(MIB), b''))) / 1e6:.1f} MB)"
            error = json.load(reply)["error"]
            return f"{reply.status} {error['code'] or error['param']}"
        except (OSError, http.client.HTTPException) as error:
            return f"failed ({type(error).__name__})"


def _tally(outcomes: list[str]) -> str:
    return ", ".join(f"{count} got {outcome}" for outcome, count in Counter(outcomes).most_common())


def _posts(route: str) -> Callable[[Callable[[], dict[str, Any] | bytes]], Client]:
    def client(make: Callable[[], dict[str, Any] | bytes]) -> Client:
        @functools.wraps(make)
        def send(host: str, port: int, times: int) -> str:
            body = made if isinstance(made := make(), bytes) else _encoded(made)
            with ThreadPoolExecutor(times) as threads:
                return _tally(list(threads.map(lambda _: _outcome(host, port, route, body), range(times))))

        return send

    return client


def _open(stack: contextlib.ExitStack, host: str, port: int, route: str, body: bytes, short: int = 0) -> None:
    """Sends a request but for its last `short` bytes, and reads nothing."""
    connection = stack.enter_context(socket.create_connection((host, port), TIMEOUT_S))
    head = b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (route.encode(), len(body))
    with contextlib.suppress(ConnectionError):
        connection.sendall(head)
        connection.sendall(memoryview(body)[: len(body) - short])


def _others(host: str, port: int, **fields: Any) -> str:
    """What an ordinary client and an operator get meanwhile."""
    ordinary = _outcome(host, port, COMPLETE, _encoded({"prompt": "Hello"} | fields))
    operator = _outcome(host, port, "/abort_request", _encoded({"rid": "x"}))
    return f"another got {ordinary[:3]}, /abort_request {operator[:3]}"


def _regexes(seed: int, count: int = 44) -> dict[str, Any]:
    draw = random.Random(seed)
    regexes = (draw.randbytes(125_000).hex() for _ in range(count))
    return {
        "text": ["a"] * count,
        "sampling_params": [{"regex": each, "max_new_tokens": 2} for each in regexes],
    }


def _calls(count: int) -> list[dict[str, Any]]:
    return [{"id": str(at), "function": {"name": "f", "arguments": "{}"}} for at in range(count)]


def unfinished_bodies(host: str, port: int, times: int) -> str:
    with contextlib.ExitStack() as stack:
        body = b" " * (16 * MIB)
        for _ in range(16 * times):
            _open(stack, host, port, COMPLETE, body, short=1)
        return _others(host, port, prompt="word " * 500, unknown="x" * MIB)


@_posts("/tokenize")
def tokenize_16_mib() -> dict[str, Any]:
    return {"prompt": "1 " * (8 * MIB - 16)}


@_posts(COMPLETE)
def prompt_of_6_mb() -> dict[str, Any]:
    return {"prompt": "1 " * 3_000_000}


@_posts(COMPLETE)
def million_bad_biases() -> dict[str, Any]:
    return {"prompt": "a", "logit_bias": {f"x{at}": "" for at in range(1_000_000)}}


@_posts(CHAT)
def messages_of_1024_calls() -> dict[str, Any]:
    calls = [{"function": {"name": "f"}}] * 1024
    return {"messages": [{"role": "assistant", "tool_calls": calls}] * 590}


@_posts(COMPLETE)
def nested_lists() -> bytes:
    return b'{"prompt":"a","unknown":[' + b"[[[[[[[[]]]]]]]]," * 940_000 + b"0]}"


@_posts(COMPLETE)
def most_token_ids() -> dict[str, Any]:
    return {"prompt": [12345] * 2_700_000}


@_posts("/detokenize")
def detokenize_2_million() -> dict[str, Any]:
    return {"tokens": [12345] * 2_000_000}


@_posts("/generate")
def regexes_of_256_kib() -> dict[str, Any]:
    return _regexes(random.getrandbits(32))


@_posts("/generate")
def regexes_that_fit() -> dict[str, Any]:
    return _regexes(random.getrandbits(32), 16)


@_posts("/generate")
def regexes_of_32_mb_each() -> dict[str, Any]:
    params = [{"regex": "." * 250_000 + str(at), "max_new_tokens": 2} for at in range(44)]
    return {"text": ["a"] * 44, "sampling_params": params}


def abandoned_regexes(host: str, port: int, times: int) -> str:
    with contextlib.ExitStack() as stack:
        for _ in range(2 * times):
            _open(stack, host, port, "/generate", _encoded(_regexes(random.getrandbits(32))))
        time.sleep(0.5)
    began = time.monotonic()
    return f"{_others(host, port, regex=f'[0-9]+{time.time_ns()}')}, after {time.monotonic() - began:.1f} s"


@_posts(COMPLETE)
def many_logprobs() -> dict[str, Any]:
    return {"prompt": ["a"] * 8, "n": 128, "max_tokens": 8000, "logprobs": 20}


@_posts(COMPLETE)
def echo_128_times() -> dict[str, Any]:
    return {"prompt": [1] * 700, "n": 128, "max_tokens": 1, "logprobs": 20, "echo": True}


def slow_readers(host: str, port: int, times: int) -> str:
    asked = {"return_logprob": True, "top_logprobs_num": 20, "stream": True, "text": "a"}
    body = _encoded(asked | {"sampling_params": {"max_new_tokens": 2000, "ignore_eos": True}})
    with contextlib.ExitStack() as stack:
        for _ in range(times):
            _open(stack, host, port, "/generate", body)
        time.sleep(20)
        return _others(host, port)


@_posts(CHAT)
def looping_template() -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"loops": True}}


@_posts("/tokenize")
def million_tokens() -> dict[str, Any]:
    return {"prompt": "The quick brown fox jumps over the lazy dog. " * 100_000}


@_posts("/tokenize")
def history_of_5000_calls() -> dict[str, Any]:
    turns = (
        [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "ok"},
        ]
        for call in _calls(5000)
    )
    return {"messages": [message for turn in turns for message in turn]}


CLIENTS: list[Client] = [
    unfinished_bodies,
    tokenize_16_mib,
    prompt_of_6_mb,
    million_bad_biases,
    messages_of_1024_calls,
    nested_lists,
    most_token_ids,
    detokenize_2_million,
    regexes_of_256_kib,
    regexes_that_fit,
    regexes_of_32_mb_each,
    abandoned_regexes,
    many_logprobs,
    echo_128_times,
    slow_readers,
    looping_template,
    million_tokens,
    history_of_5000_calls,
]
