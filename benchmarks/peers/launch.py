"""Starts a setup's programs on the chosen cores, watches their memory, and ends them."""

import contextlib
import ipaddress
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.peers.setups import KV_BYTES, LOOPBACK, MODEL_NAME, Setup
from common.errors import UserError
from kvbaton.bench.serve.client import Client, Timing

START_S = 1800.0
STOP_S = 15.0


class Running(NamedTuple):
    client: Client
    start_s: float  # until its first answer
    roots: list[psutil.Process]

    def memory(self) -> tuple[int, int]:
        """Of all its processes, with shared pages counted once; and the largest one's resident bytes."""
        processes = _descendants(self.roots)
        return sum(each.memory_full_info().pss for each in processes), max(map(_resident, processes))


def _resident(process: psutil.Process) -> int:
    """Without shared memory beyond one KV pool: a worker that pulls from another maps that one's too."""
    status = Path(f"/proc/{process.pid}/status").read_text().split()
    shared = int(status[status.index("RssShmem:") + 1]) * 1024
    return process.memory_info().rss - max(0, shared - KV_BYTES)


@contextlib.contextmanager
def launch(setup: Setup, cores: list[int], log: Path) -> Iterator[Running]:
    # A setting left in the shell would change one server and not the others.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("KVBATON_", "LLAMA_", "VLLM_", "OMP_"))
    }
    roots: list[psutil.Process] = []
    began = time.perf_counter()
    try:
        with log.open("w") as output:
            for program in setup.programs:
                command = ["taskset", "--cpu-list", ",".join(map(str, cores)), *map(str, program.words)]
                environment = inherited | program.environment
                roots.append(
                    psutil.Popen(command, stdout=output, stderr=output, env=environment, process_group=0)
                )
        client = Client(f"http://{LOOPBACK}:{setup.programs[-1].port}", model=MODEL_NAME)
        _wait_for_an_answer(client, roots)
        running = Running(client, time.perf_counter() - began, roots)
        _check_loopback(roots)
        yield running
    finally:
        _stop(roots)


def _wait_for_an_answer(client: Client, roots: list[psutil.Process]) -> None:
    deadline = time.perf_counter() + START_S
    while True:
        client.send(["Hello"], 2, timing := Timing(time.perf_counter()))
        if not timing.error:
            return
        if any(root.status() == psutil.STATUS_ZOMBIE for root in roots):
            raise UserError("it exited while starting")
        if timing.ended > deadline:
            raise UserError(f"it gave no answer in {START_S:g} s ({timing.error})")
        time.sleep(0.1)


def _check_loopback(roots: list[psutil.Process]) -> None:
    for process in _descendants(roots):
        sockets = process.net_connections("tcp")
        for host in (each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr):
            if not ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback:
                raise UserError(f"{process.name()} listens beyond loopback, at {host}")


def _descendants(roots: list[psutil.Process]) -> list[psutil.Process]:
    return [process for root in roots for process in (root, *root.children(recursive=True))]


def _stop(roots: list[psutil.Process]) -> None:
    processes = _descendants(roots)
    for root in roots:
        root.send_signal(signal.SIGINT)
    psutil.wait_procs(roots, STOP_S)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(roots, STOP_S)
