"""Gathers the wheels that `make test-gpu` and `make bench-gpu` need on a machine with no network.

Its arguments are a folder, and any more of `pip download`'s.
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A machine that is set up for PyTorch has these, and they are too large to carry or must match its others.
THERE_ALREADY = {
    *("torch", "transformers", "numpy", "huggingface-hub", "safetensors", "tokenizers", "jinja2", "rich"),
    *("httpx", "prometheus-client", "psutil", "python-dateutil", "uvloop"),
}
# pip takes a platform's tag literally, so each glibc up to Ubuntu 22.04's is named.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]


def requirements():
    """kvbaton's own, by their names."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return {re.match(r"[\w-]+", each)[0]: each for each in listed}


def main(folder, *more):
    for old in Path(folder).glob("*.whl"):  # two versions of one package would not install
        old.unlink()
    return subprocess.call(
        [
            *(sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, "--only-binary=:all:"),
            *("--constraint", ROOT / "constraints.txt", "--python-version=3.12"),
            *(f"--platform={platform}" for platform in PLATFORMS),
            *(each for name, each in requirements().items() if name not in THERE_ALREADY),
            *more,
        ]
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
