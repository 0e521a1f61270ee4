"""A process that serves a buffer of known bytes, and the tests' handle on one."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import psutil

import kvtransfer


def pattern(size, seed):
    return np.random.default_rng(seed).integers(1, 2**63, size // 8, np.int64).view(np.uint8)


def make_buffer(contents, device):
    if device == "cuda":
        import torch

        return kvtransfer.wrap(torch.from_numpy(contents).cuda())
    buffer = kvtransfer.shared_buffer(len(contents))
    buffer.array[:] = contents
    return buffer


@functools.cache
def _parent():
    """It forks the sources, since starting Python would take longer than most tests of one."""
    command, root = [sys.executable, "-m", "tests.support.source"], Path(__file__).parents[2]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root, text=True)


class Source:
    def __init__(self, backend, size, seed, device="cpu", port=0, host="127.0.0.1", **environment):
        order = [backend, size, seed, device, port, host, dict(os.environ) | environment]
        print(json.dumps(order), file=_parent().stdin, flush=True)
        self.contents = pattern(size, seed)
        answer = _parent().stdout.readline().split()
        assert answer, "the source did not start"
        self.process, self.endpoint = psutil.Process(int(answer[0])), bytes.fromhex(answer[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.suspend()
        while self.process.status() != psutil.STATUS_STOPPED:
            pass

    def thaw(self):
        self.process.resume()


def _serve(answers, lifeline, backend, size, seed, device, port, host, environment):
    os.environ.clear()
    os.environ.update(environment)
    transport = kvtransfer.Transport(make_buffer(pattern(size, seed), device), backend, host=host, port=port)
    print(os.getpid(), transport.endpoint.hex(), file=answers, flush=True)
    os.read(lifeline, 1)  # until the parent ends


def main():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no source lingers as a zombie
    answers, (lifeline, held) = os.fdopen(os.dup(1), "w"), os.pipe()
    os.dup2(2, 1)
    for order in sys.stdin:
        if not os.fork():
            try:
                os.close(held)
                _serve(answers, lifeline, *json.loads(order))
            except BaseException:
                traceback.print_exc()
                print(file=answers, flush=True)
            os._exit(0)


if __name__ == "__main__":
    main()
