"""How each of our processes starts and ends."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

import msgspec

from common.errors import UserError
from common.settings import Settings
from common.telemetry import logs


def run(name: str, body: Callable[[], None]) -> NoReturn:
    """Shows a UserError as one message. Anything else is a bug, and keeps its traceback."""
    logs.start(name)
    code = 0
    try:
        body()
    except* UserError as group:
        logs.fatal(str(group.exceptions[0]))
        code = 1
    except* KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except* BrokenPipeError:
        code = 128 + signal.SIGPIPE
    except* Exception:
        logs.fatal(traceback.format_exc())
        code = 1
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    # An orderly exit would wait for a step, a download or a read that may take minutes.
    os._exit(code)


class Launch(msgspec.Struct):
    """What a child is told, on standard input: a command line would show its secrets to all."""

    name: str
    command: str
    settings: msgspec.Raw
    listener: int | None  # a descriptor
    rank: int | None


def spawn(
    name: str,
    command: str,
    settings: Settings,
    environment: dict[str, str],
    *,
    listener: socket.socket | None = None,
    rank: int | None = None,
) -> subprocess.Popen[bytes]:
    """The child ends with this process, however that ends. It takes over a port that is open already."""
    descriptor = listener.fileno() if listener else None
    # The child inherits this, or an early SIGINT would print a traceback from among its imports.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        child = subprocess.Popen(
            # -P, or a common.py in the working directory would stand in for our package.
            [sys.executable, "-P", "-m", "kvbaton.launch.child", name],
            bufsize=0,
            stdin=subprocess.PIPE,
            pass_fds=[] if descriptor is None else [descriptor],
            env=os.environ | environment,
            process_group=0,  # Ctrl-C is ours to pass on
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert child.stdin
    launch = Launch(name, command, msgspec.Raw(msgspec.json.encode(settings)), descriptor, rank)
    with contextlib.suppress(BrokenPipeError):
        child.stdin.write(msgspec.json.encode(launch) + b"\n")
    return child


def fate(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed (by SIGKILL, as when memory runs out)"
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
