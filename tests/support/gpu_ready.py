"""Says what `make test-gpu` or `make bench-gpu` lacks here, if anything. Arguments name more packages."""

import importlib
import sys
from importlib import metadata

from tests.support.wheelhouse import THERE_ALREADY, requirements

# Between them they import all that a pair does, so a package's own needs show here and not in a worker's log.
PROGRAMS = ["kvbaton.launch.up", "kvbaton.launch.serve", "loadbalancer.http.app", "engine.worker.leader"]


def lacking(names):
    """What to tell the user of the packages among these that are not installed."""
    missing = [name for name in names if not any(metadata.distributions(name=name))]
    if not missing:
        return None
    more = [name for name in missing if name in THERE_ALREADY or name not in requirements()]
    command = f"make wheelhouse ARGS='{' '.join(more)}'" if more else "make wheelhouse"
    return (
        f"{sys.executable} lacks {', '.join(missing)}. Run `make install`. "
        f"With no network, run `{command}` on another machine and bring its wheelhouse folder here."
    )


def main(*more):
    if message := lacking([*requirements(), "triton", *more]):
        return message
    for name in PROGRAMS:
        importlib.import_module(name)
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        return (
            f"Every package is here, but torch {torch.__version__} sees no GPU. `nvidia-smi` should list one."
        )
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
