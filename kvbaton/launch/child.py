"""A process that `kvbaton up` or a worker starts: `python -P -m kvbaton.launch.child NAME`.

It is told what to be in one line on standard input. That pipe then stays open, and closes when the parent
ends, however it ends: that is how no process is left behind.
"""

import os
import signal
import socket
import sys
import threading
import time

import msgspec

from common.settings import BalancerSettings, WorkerSettings
from kvbaton.launch import process
from kvbaton.launch.serve import serve

GRACE_S = 3.0


def follow_parent() -> None:
    sys.stdin.buffer.read()
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(GRACE_S)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until it serves, there is nothing to tidy
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    if not (line := sys.stdin.buffer.readline()):
        return
    launch = msgspec.json.decode(line, type=process.Launch)
    kind = BalancerSettings if launch.command == "lb" else WorkerSettings
    settings = msgspec.json.decode(launch.settings, type=kind)
    listener = None if launch.listener is None else socket.socket(fileno=launch.listener)

    def body() -> None:
        threading.Thread(target=follow_parent, name="follow-parent", daemon=True).start()
        serve(launch.command, settings, listener, launch.rank)

    process.run(launch.name, body)


if __name__ == "__main__":
    main()
