"""How each of our processes starts and ends."""

import contextlib
import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from common.errors import UserError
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


def set_title(name: str) -> None:
    """What `ps` shows. A forked process would show its parent's command line, with any secret on it."""
    if sys.platform == "linux":
        # The 48th and 49th fields say where the command line lies in our memory.
        start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
        ctypes.memmove(
            start, f"kvbaton: {name}".encode()[: end - start - 1].ljust(end - start, b"\0"), end - start
        )


def fate(code: int | None) -> str:
    if code is None:
        return "ended"
    if code == -signal.SIGKILL:
        return "was killed (by SIGKILL, as when memory runs out)"
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
