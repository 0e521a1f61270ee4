"""The limits of the cgroups that this process is in, in version 1 or 2. A parent's limit binds it too."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

PROCESS = Path("/proc/self")


def cpu_quotas() -> Iterator[float]:
    """In cores."""
    for folder in _folders("cpu"):
        match _read(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us").split():
            case [quota, period] if quota.isdigit():  # or "max", or -1
                yield int(quota) / int(period)


def memory_limits() -> Iterator[int]:
    for folder in _folders("memory"):
        if (limit := _read(folder, "memory.max", "memory.limit_in_bytes").strip()).isdigit():
            yield int(limit)


def _folders(controller: str) -> Iterator[Path]:
    """This process's own cgroup and each one above it, as far up as is mounted here."""
    lines = (line.split(":", 2) for line in _read(PROCESS, "cgroup").splitlines())
    ours = {name: Path(path) for _, names, path in lines for name in names.split(",")}
    for line in _read(PROCESS, "mountinfo").split("\n")[:-1]:
        fields = line.split(" ")
        root, mount = (Path(_unescaped(field)) for field in fields[3:5])
        kind, options = fields[-3], fields[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            path = ours.get("" if kind == "cgroup2" else controller, root)
            # A container often has only its own cgroup mounted, under the name that the host gives it.
            inner = path.relative_to(root) if path.is_relative_to(root) else Path()
            yield from (mount / each for each in (inner, *inner.parents))


def _read(folder: Path, *names: str) -> str:
    """The text of whichever of these files exist."""
    paths = (folder / name for name in names)
    return "".join(os.fsdecode(path.read_bytes()) for path in paths if os.access(path, os.R_OK))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
