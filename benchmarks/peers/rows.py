"""The workloads. Each gives its figures by name."""

import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from benchmarks.peers.setups import CLIENTS, CONTEXT
from common.errors import UserError
from kvbaton.bench.serve.client import Client, Timing
from kvbaton.bench.serve.load import MAX_HALVINGS, PRECISION, PROBE_CHATS, Load, search
from kvbaton.bench.serve.results import LEAST_WAITS, Run, Slo, goodput
from kvbaton.bench.serve.workloads import made_up, words

ROUNDS = 3
TINY, SHORT, LONG, ANSWER = 16, 128, 1024, 64
STREAMS, SETTLED_TOKENS = 4, 8
LEAST_GOODPUT_REQUESTS = 40
POLL_S = 0.05

Figures = dict[str, float]


class Aim(NamedTuple):
    slo: Slo
    to_beat: float  # the best goodput of the server's other setups


def stream(client: Client, _: Aim) -> Figures:
    run = _loop(client, 1, ROUNDS, TINY, SHORT)
    assert run.tpot_ms
    return {"stream": 1000 / run.tpot_ms.p50}


def prompt(client: Client, _: Aim) -> Figures:
    run = _loop(client, 1, ROUNDS, LONG, 1)
    assert run.ttft_ms
    return {"prompt": LONG * 1000 / run.ttft_ms.p50}


def loop(client: Client, _: Aim) -> Figures:
    return {"loop": _loop(client, CLIENTS, 4 * CLIENTS, SHORT, ANSWER).output_tokens_per_s}


def pause(client: Client, _: Aim) -> Figures:
    pauses, waits = zip(*(_interrupt(client) for _ in range(ROUNDS)), strict=True)
    return {"pause": 1000 * statistics.median(pauses), "pause_ttft": 1000 * statistics.median(waits)}


def mixed(client: Client, aim: Aim) -> Figures:
    """A setup that is no better than another of its server's has no figure."""
    alone = Load(client, made_up(ROUNDS, [(LONG, LONG)], [(2, 2)]), aim.slo).in_a_loop(1)
    if not alone.good_share:  # then a quarter of the requests miss, at any rate
        return {} if aim.to_beat else {"goodput": 0}
    lengths = [(size, size) for size in (SHORT, SHORT, SHORT, LONG)]

    def load(requests: int) -> Load:
        return Load(client, made_up(requests, lengths, [(ANSWER, ANSWER)]), aim.slo)

    def run_at(rate: float) -> Run:
        lasting = math.ceil(rate * LEAST_WAITS * (aim.slo.ttft_s or 0))  # so that no good run is a burst
        return without_lulls(load(max(LEAST_GOODPUT_REQUESTS, lasting)), rate)

    if not aim.to_beat:
        start = load(PROBE_CHATS).in_a_loop(1).requests_per_s or 1
        return {"goodput": goodput(search(run_at, start / 2**MAX_HALVINGS, start, math.inf)) or 0}
    found = goodput(search(run_at, better := aim.to_beat * PRECISION, better, math.inf))
    return {"goodput": found} if found else {}


ROWS: dict[str, Callable[[Client, Aim], Figures]] = {
    "stream": stream,
    "prompt": prompt,
    "loop": loop,
    "pause": pause,
    "goodput": mixed,
}


def warm(client: Client) -> None:
    """Whatever a server sets up on its first batch is not held against it."""
    _loop(client, STREAMS, STREAMS, SHORT, 4)


def without_lulls(load: Load, rate: float) -> Run:
    """Lone requests at a rate, less the time in which the server has none. Only latencies stay meaningful."""
    ended = 0

    def count(_: str, requests: int) -> None:
        nonlocal ended
        ended = max(ended, requests)

    def starts() -> Iterator[float]:
        began, skipped = time.perf_counter(), 0.0
        for sent, start in enumerate(load.workload.starts):
            due = began + start / rate - skipped
            while (left := due - time.perf_counter()) > 0 and ended < sent:
                time.sleep(min(left, POLL_S))
            skipped += max(0, left)
            yield start - skipped * rate

    hurried = Load(load.client, load.workload._replace(starts=starts()), load.slo, count)
    return hurried.at_rate(rate, give_up=True)


def _loop(client: Client, clients: int, requests: int, inputs: int, outputs: int) -> Run:
    run = Load(client, made_up(requests, [(inputs, inputs)], [(outputs, outputs)])).in_a_loop(clients)
    if run.failed:
        raise UserError(f"{run.failed} requests failed, as with: {next(iter(run.errors))}")
    if (run.input_tokens, run.output_tokens) != (requests * inputs, requests * outputs):
        raise UserError(f"it counts {run.input_tokens} tokens in and {run.output_tokens} out, not those sent")
    return run


def _interrupt(client: Client) -> tuple[float, float]:
    """The longest gap in running streams while a long prompt is read, and that prompt's first token."""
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
    return max(gaps), long.ttft
