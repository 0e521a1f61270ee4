"""The workloads, but for goodput's. Each runs one round, and gives its figures by name."""

import threading
import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from benchmarks.peers.setups import CLIENTS, CONTEXT
from common.errors import UserError
from kvbaton.bench.serve.client import Client, Timing
from kvbaton.bench.serve.load import Load
from kvbaton.bench.serve.results import Run
from kvbaton.bench.serve.workloads import made_up, words

TINY, SHORT, LONG, ANSWER = 16, 128, 1024, 64
STREAMS, SETTLED_TOKENS = 4, 8
POLL_S = 0.05

Figures = dict[str, float]


def stream(client: Client, tokens: int = SHORT) -> Figures:
    run = _loop(client, 1, 1, TINY, tokens)
    assert run.tpot_ms
    return {"stream": 1000 / run.tpot_ms.p50}


def prompt(client: Client) -> Figures:
    run = _loop(client, 1, 1, LONG, 1)
    assert run.ttft_ms
    return {"prompt": LONG * 1000 / run.ttft_ms.p50}


def loop(client: Client, requests: int = 2 * CLIENTS, inputs: int = SHORT, outputs: int = ANSWER) -> Figures:
    return {"loop": _loop(client, CLIENTS, requests, inputs, outputs).output_tokens_per_s}


def pause(client: Client) -> Figures:
    """The longest gap in running streams while a long prompt is prefilled, and that prompt's first token."""
    streams = [Timing(time.perf_counter()) for _ in range(STREAMS)]
    threads = [
        threading.Thread(target=client.send, args=([words(TINY)], CONTEXT - 2 * TINY, each), daemon=True)
        for each in streams
    ]

    def wait_for_tokens_after(moment: float) -> None:
        while not all(len(each.chunks) >= SETTLED_TOKENS and each.chunks[-1] > moment for each in streams):
            if ended := next((each for each in streams if each.ended), None):
                raise UserError(f"a stream ended too soon ({ended.error or 'it was finished'})")
            time.sleep(POLL_S)

    try:
        for thread in threads:
            thread.start()
        wait_for_tokens_after(0)
        # With a second token, a split server has to move the KV too.
        client.send([words(LONG)], 2, long := Timing(time.perf_counter()))
        if long.error:
            raise UserError(f"the long prompt failed: {long.error}")
        wait_for_tokens_after(long.ended)
    finally:
        for each in streams:
            each.wanted = False
    for thread in threads:
        thread.join()
    gaps = [end - start for each in streams for start, end in pairwise(each.chunks) if end > long.due]
    return {"pause": 1000 * max(gaps), "pause_ttft": 1000 * long.ttft}


class Row(NamedTuple):
    measure: Callable[[Client], Figures]
    rounds: int
    probe: Callable[[Client], Figures]  # a shorter form, which is enough to choose a peer's setup


ROWS = {
    "stream": Row(stream, 3, lambda client: stream(client, SHORT // 4)),
    "prompt": Row(prompt, 3, prompt),
    "loop": Row(loop, 2, lambda client: loop(client, CLIENTS, SHORT // 2, ANSWER // 2)),
    "pause": Row(pause, 3, pause),
}


def warm(client: Client) -> None:
    """Whatever a server sets up on its first batch is not held against it."""
    _loop(client, STREAMS, STREAMS, ANSWER, 4)


def wake(client: Client) -> None:
    """Nor is whatever it has to catch up on after it was stopped."""
    _loop(client, 1, 1, TINY, 4)


def _loop(client: Client, clients: int, requests: int, inputs: int, outputs: int) -> Run:
    run = Load(client, made_up(requests, [(inputs, inputs)], [(outputs, outputs)])).in_a_loop(clients)
    if run.failed:
        raise UserError(f"{run.failed} requests failed, as with: {next(iter(run.errors))}")
    if (run.input_tokens, run.output_tokens) != (requests * inputs, requests * outputs):
        raise UserError(f"it counts {run.input_tokens} tokens in and {run.output_tokens} out, not those sent")
    return run
