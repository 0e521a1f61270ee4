"""What the commands that start servers in turns have in common."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from common.errors import UserError


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    cores = sorted(os.sched_getaffinity(0))[:2]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvbaton/peers")
    made = argparse.ArgumentParser(name, description=description, allow_abbrev=False)
    add = made.add_argument
    add("--cores", nargs="+", type=int, default=cores, help="the servers' (default: the first two)")
    add("--cache", type=Path, default=cache, help="where the peers are kept (default: %(default)s)")
    return made


def check_cores(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    options.cores, allowed = sorted(set(options.cores)), os.sched_getaffinity(0)
    if len(options.cores) < 2 or not set(options.cores) <= allowed:
        parser.error(f"--cores needs two or more of {sorted(allowed)}")


def keep_off(cores: list[int]) -> None:
    """This process is the client. It leaves the servers' cores if there are others."""
    os.sched_setaffinity(0, os.sched_getaffinity(0) - set(cores) or cores)


def main(name: str, run: Callable[[], int]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    try:
        sys.exit(run())
    except (UserError, OSError) as error:
        sys.exit(f"{name}: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
