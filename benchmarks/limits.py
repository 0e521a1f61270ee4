"""Sends a load balancer that is capped at 1 GiB more than it should take, once and tenfold, beside a stream.

The pair behind it is real, with a small random model that has a real tokenizer and a context of 128K.
"""

import argparse
import contextlib
import http.client
import json
import multiprocessing
import resource
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx
import limits_connections
import limits_requests
import psutil
from running import up
from soak import CONFIG

from common import hub
from common.settings import DEFAULT_MODEL

MIB = 1 << 20
CAP_MIB, EXTRA_PAUSE_MS, WORKER_GROWTH_MIB = 1024, 250, 512
CONTEXT = 1 << 17
TEMPLATE = (
    "{% if loops %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ message.tool_calls }}\n{% endfor %}"
)


class Fleet(NamedTuple):
    url: str
    balancer: psutil.Process
    workers: list[psutil.Process]
    worker_url: str


@contextlib.contextmanager
def fleet(model: Path) -> Iterator[Fleet]:
    shutil.copy(hub.download(DEFAULT_MODEL, None, hub.SMALL_FILES) / "tokenizer.json", model)
    sizes = {"vocab_size": 49152, "eos_token_id": 2, "max_position_embeddings": CONTEXT}
    (model / "config.json").write_text(json.dumps(CONFIG | sizes))
    (model / "chat_template.jinja").write_text(TEMPLATE)
    flags = f"--model={model}", "--load-format=dummy", f"--kv-cache-tokens={2 * CONTEXT}", "--log-level=error"
    with up(*flags, "--disaggregate=always") as cluster:
        rows = httpx.get(f"{cluster.url}/cluster", trust_env=False).json()["workers"]
        workers = [psutil.Process(row["pid"]) for row in rows]
        port = urlsplit(cluster.url).port
        [balancer] = [
            child
            for child in cluster.process.children(recursive=True)
            if any(each.laddr.port == port and each.status == "LISTEN" for each in child.net_connections())
        ]
        balancer.rlimit(resource.RLIMIT_DATA, (CAP_MIB * MIB, CAP_MIB * MIB))
        yield Fleet(cluster.url, balancer, workers, rows[-1]["url"])


def follow_a_stream(address: str, heard_at: "Synchronized[float]", longest: "Synchronized[float]") -> None:
    """In a process of its own, so that the other clients do not hold it up."""
    connection = http.client.HTTPConnection(address)
    asked = {"prompt": "a", "max_tokens": CONTEXT - 1, "stream": True, "ignore_eos": True, "temperature": 0}
    connection.request("POST", "/v1/completions", json.dumps(asked))
    for line in connection.getresponse():
        if b'"choices"' in line:
            now = time.monotonic()
            longest.value, heard_at.value = max(longest.value, now - (heard_at.value or now)), now


@contextlib.contextmanager
def beside_a_stream(url: str) -> Iterator[list[float]]:
    """Afterwards the list has its longest pause, in ms."""
    heard_at, longest, result = multiprocessing.Value("d"), multiprocessing.Value("d"), list[float]()
    follower = multiprocessing.Process(target=follow_a_stream, args=(urlsplit(url).netloc, heard_at, longest))
    follower.start()
    try:
        while not heard_at.value and follower.is_alive():
            time.sleep(0.05)
        time.sleep(0.2)
        longest.value = 0
        yield result
        result.append(1000 * max(longest.value, time.monotonic() - heard_at.value))
    finally:
        follower.kill()
        follower.join()


def resident_mib(process: psutil.Process) -> float:
    total = 0
    for each in (process, *process.children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += each.memory_info().rss
    return total / MIB


@contextlib.contextmanager
def peaks(processes: list[psutil.Process]) -> Iterator[list[float]]:
    """Of resident memory, with that of their children."""
    found, done = [resident_mib(each) for each in processes], threading.Event()

    def sample() -> None:
        while not done.wait(0.1):
            found[:] = map(max, found, map(resident_mib, processes))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield found
    finally:
        done.set()
        sampler.join()


def wait_for_closing(balancer: psutil.Process) -> None:
    """Clearing up after a row belongs to that row."""
    deadline = time.monotonic() + 30
    while balancer.num_fds() > 100 and time.monotonic() < deadline:
        time.sleep(0.1)


def comes_to_rest(url: str) -> bool:
    for _ in range(100):
        time.sleep(0.1)
        state = httpx.get(f"{url}/cluster", trust_env=False).json()
        at_workers = sum(row["running"] + row["waiting"] for row in state["workers"])
        if not (state["requests"] or state["queued"] or state["request_bytes"] or at_workers):
            return len(state["workers"]) == 2
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the names of the rows to run")
    only, missed = parser.parse_args().only or [""], 0
    with tempfile.TemporaryDirectory() as model, fleet(Path(model)) as served:
        with beside_a_stream(served.url) as usual:
            time.sleep(3)
        at_first = [resident_mib(each) for each in served.workers]
        rows = [
            (each.__name__, each, served.url) for each in limits_connections.CLIENTS + limits_requests.CLIENTS
        ]
        rows.append(("endless_pipeline_to_a_worker", limits_connections.endless_pipeline, served.worker_url))
        print(f"The stream's longest pause is usually {usual[0]:.0f} ms.")
        print(f"{'':34}{'seconds':>8}{'lb MiB':>8}{'worker +MiB':>12}{'pause +ms':>10}")
        for name, client, url in (row for row in rows if any(part in row[0] for part in only)):
            for times in (1, 10):
                began, target = time.monotonic(), urlsplit(url)
                with (
                    peaks([served.balancer, *served.workers]) as memory,
                    beside_a_stream(served.url) as pause,
                ):
                    got = client(target.hostname, target.port, times)
                    wait_for_closing(served.balancer)
                seconds, extra = time.monotonic() - began, pause[0] - usual[0]
                growth = max(peak - first for peak, first in zip(memory[1:], at_first, strict=True))
                within = memory[0] < CAP_MIB and growth < WORKER_GROWTH_MIB and extra < EXTRA_PAUSE_MS
                good = comes_to_rest(served.url) and within and "failed" not in got and "got 500" not in got
                missed += not good
                figures = f"{seconds:8.1f}{memory[0]:8.0f}{growth:12.0f}{extra:10.0f}"
                print(f"{name:30}{times:3}x{figures}  {'' if good else 'MISSED: '}{got}", flush=True)
    print(f"Targets: {CAP_MIB} MiB, +{WORKER_GROWTH_MIB} MiB, +{EXTRA_PAUSE_MS} ms, and rest afterwards.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
