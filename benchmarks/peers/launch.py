"""Starts a setup's programs on the chosen cores, keeps them stopped outside their turns, and ends them."""

import contextlib
import ipaddress
import os
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.peers.setups import LOOPBACK, SERVERS, Bench, Setup
from common.errors import UserError
from kvbaton.bench.serve.client import Client, Timing

START_S = 1800.0
STOP_S = 15.0
FAULTS = UserError, psutil.Error
MOST_DISTURBANCE = 0.1  # of the cores' time. Beyond it, a figure says little about its server


class Running:
    """Even at rest a server takes some CPU time, so it gets none but in `turn`."""

    def __init__(self, bench: Bench, server: str, setup: Setup) -> None:
        self._programs, self._bench = SERVERS[server].programs(bench, setup), bench
        self._workers, self._pool_bytes = SERVERS[server].workers, setup.kv_bytes(bench.work)
        self._roots: list[psutil.Process] = []
        self._turns_s = self._foreign_s = 0.0
        self.url = f"http://{LOOPBACK}:{self._programs[-1].port}"
        name = re.sub(r"[^\w.]+", "-", f"{server} {setup}")[:200]
        self.log = bench.cache / "logs" / f"{name}.log"

    def client(self, timeout: float = 600.0) -> Client:
        return Client(self.url, model=str(self._bench.model), timeout=timeout)

    def start(self) -> float:
        """Gives the seconds until its first answer."""
        # A setting left in the shell would change one server and not the others.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("KVBATON_", "LLAMA_", "VLLM_", "OMP_"))
        }
        self.log.parent.mkdir(parents=True, exist_ok=True)
        began, cores = time.perf_counter(), ",".join(map(str, self._bench.cores))
        with self.log.open("w") as output:
            for program in self._programs:
                command = ["taskset", "--cpu-list", cores, *map(str, program.words)]
                environment = inherited | program.environment
                self._roots.append(
                    psutil.Popen(command, stdout=output, stderr=output, env=environment, process_group=0)
                )
        _wait_for_an_answer(self.client(), self._roots)
        start_s = time.perf_counter() - began
        _check_loopback(self._roots)
        self._signal(signal.SIGSTOP)
        return start_s

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        began, foreign = time.perf_counter(), self._foreign_clock()
        self._signal(signal.SIGCONT)
        try:
            yield
        finally:
            self._signal(signal.SIGSTOP)
        self._turns_s += time.perf_counter() - began
        self._foreign_s += self._foreign_clock() - foreign

    @property
    def disturbance(self) -> float:
        """The share of the cores that other programs took during its turns."""
        return max(0, self._foreign_s) / (self._turns_s * len(self._bench.cores))

    def memory(self) -> tuple[int, int]:
        """Of all its processes, with shared pages counted once; and the largest one's resident bytes.

        Our pools are shared memory, and by default larger than the peers'. Only as much of them counts.
        """
        processes = _descendants(self._roots)
        pools = sum(_field(each, "smaps_rollup", "Pss_Shmem") for each in processes)
        total = sum(_field(each, "smaps_rollup", "Pss") for each in processes)
        largest = max(
            each.memory_info().rss - max(0, _field(each, "status", "RssShmem") - self._pool_bytes)
            for each in processes
        )
        return total - max(0, pools - self._workers * self._pool_bytes), largest

    def close(self) -> None:
        processes = _descendants(self._roots)
        self._signal(signal.SIGCONT)
        for root in self._roots:
            root.send_signal(signal.SIGINT)
        psutil.wait_procs(self._roots, STOP_S)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(self._roots, STOP_S)
        self._roots = []

    def _foreign_clock(self) -> float:
        """The cores' busy time, less that of the server and the client. Only its differences count."""
        cores, every_core = self._bench.cores, psutil.cpu_times(percpu=True)
        busy = sum(every_core[core].user + every_core[core].nice + every_core[core].system for core in cores)
        client = time.process_time() if os.sched_getaffinity(0) & set(cores) else 0
        return busy - client - sum(sum(each.cpu_times()[:4]) for each in _descendants(self._roots))

    def _signal(self, number: signal.Signals) -> None:
        for process in _descendants(self._roots):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def _field(process: psutil.Process, file: str, name: str) -> int:
    found = re.search(rf"^{name}:\s+(\d+) kB", Path(f"/proc/{process.pid}/{file}").read_text(), re.MULTILINE)
    return int(found[1]) * 1024 if found else 0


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
