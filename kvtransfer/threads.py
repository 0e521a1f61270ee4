"""Every thread of the library starts here."""

import logging
import threading
from collections.abc import Callable

from kvtransfer import cuda
from kvtransfer.backend import TransferError

log = logging.getLogger(__name__)


def start_thread(name: str, gpu: int | None, work: Callable[[], None]) -> threading.Thread:
    """A daemon whose current device is `gpu`. Left alone, CUDA would open a context for it on GPU 0."""

    def run() -> None:
        try:
            if gpu is not None:
                cuda.use(gpu)
        except TransferError as error:  # it still has futures to end
            log.error("thread %s cannot use GPU %d: %s", name, gpu, error)
        work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
