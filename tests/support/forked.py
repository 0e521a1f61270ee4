"""Servers forked from a process that has imported torch already, so that each starts in a moment."""

import contextlib
import multiprocessing
import os
import sys
import tempfile

import httpx

from tests.support.processes import Server, free_port

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        __name__,
        "kvbaton.cli.main",
        "kvbaton.launch.node",
        "engine.worker.leader",
        "engine.worker.follower",
        "loadbalancer.http.app",
        "transformers.models.auto.tokenization_auto",
    ]
)


class _Command(_context.Process):
    """With as much of Popen's interface as `Server` uses."""

    def __init__(self, arguments, log):
        super().__init__()
        self._arguments, self._log = arguments, log

    def run(self):
        from kvbaton.cli import main as cli

        for stream in (1, 2):
            os.dup2(os.open(self._log, os.O_WRONLY | os.O_APPEND), stream)
        os.environ.update(KVBATON_DEVICE="cpu", KVBATON_THREADS="1")
        sys.argv = ["kvbaton", *self._arguments]
        cli.main()

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        return self.exitcode


class ForkedServer(Server):
    def __init__(self, command, *flags):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=200, trust_env=False)
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.process = _Command([command, "--port", str(self.port), *map(str, flags)], self._log.name)
        self.process.start()


@contextlib.contextmanager
def split_cluster(*flags, prefill=(1,), decode=(1,)):
    """A load balancer that hands off every prompt, and then its workers, of these tensor-parallel sizes."""
    with contextlib.ExitStack() as stack:

        def start(role, size):
            # Each rank is a node, since a node would start its other ranks without forking.
            group = "--tp", size, "--nnodes", size, "--dist-init-addr", f"127.0.0.1:{free_port()}"
            ranks = [
                stack.enter_context(ForkedServer(role, *flags, *group, "--node-rank", rank))
                for rank in range(size)
            ]
            return ranks[0]

        workers = [start("prefill", size) for size in prefill] + [start("decode", size) for size in decode]
        urls = [worker.ready().url for worker in workers]
        fleets = "--prefill", *urls[: len(prefill)], "--decode", *urls[len(prefill) :]
        balancer = stack.enter_context(ForkedServer("lb", *fleets, "--disaggregate", "always"))
        balancer.workers(len(workers))
        yield balancer, *workers
