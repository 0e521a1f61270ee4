"""Gives each part a process, so that it has the whole card, and its crash costs no other part's figures."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from benchmarks.gpu.cases import Figure, Sizes

Part = Callable[[Sizes], Iterator[Figure]]

TIDY_S = 15
NO_TIME = "no time was left. Run it alone with --parts, or raise --seconds."


class Failed(Exception):
    pass


def run_apart(part: Part, sizes: Sizes, deadline: float) -> Iterator[Figure]:
    if time.monotonic() > deadline:
        raise Failed(NO_TIME)
    # CUDA does not survive a fork, and any import may have started it.
    context = (
        multiprocessing.get_context("spawn")
        if sizes.device == "cuda"
        else multiprocessing.get_context("fork")
    )
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_send, args=(part, sizes, theirs))
    child.start()
    assert child.pid
    theirs.close()
    try:
        while ours.poll(max(0, deadline - time.monotonic())):
            if (figure := ours.recv()) is None:
                return
            yield figure
        os.kill(child.pid, signal.SIGINT)  # which lets it stop the servers that it started
        raise Failed(NO_TIME)
    except EOFError:
        raise Failed("it failed, and any message of its own is above.") from None
    finally:
        ours.close()
        child.join(TIDY_S)
        child.kill()


def _send(part: Part, sizes: Sizes, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    for figure in part(sizes):
        pipe.send(figure)
    pipe.send(None)
