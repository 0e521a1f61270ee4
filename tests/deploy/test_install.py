"""Installed as users install it: outside the checkout, from a wheel or a git URL."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from engine.kernels.cpu import usable_instruction_sets
from tests.support.models import assert_greedy
from tests.support.processes import Server

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
# To save time it does not optimize, and fails for the other instruction sets, which a build must bear.
TWO_INSTRUCTION_SETS = """#!/bin/sh
case "$*" in *-DISA=portable* | *"-DISA={} "*) ;; *-DISA=*) exit 1 ;; esac
exec cc "$@" -O0
"""


@pytest.fixture
def source(tmp_path):
    built = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=built)


def wheel_from(requirement, folder, **environment):
    subprocess.check_call([*PIP, "wheel", *OFFLINE, "-w", folder, requirement], env=os.environ | environment)
    return next(folder.glob("*.whl"))


@pytest.fixture(autouse=True)
def no_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def serve(wheel, tiny, tmp_path):
    """Gives the cluster's kernels and its output."""
    home = tmp_path / "environment"
    venv.create(home)
    subprocess.check_call([*PIP, "--python", home / "bin/python", "install", "--no-compile", *OFFLINE, wheel])
    # This lends our dependencies but not the checkout: the .pth files of a folder so named are not read.
    (next(home.glob("lib/*/site-packages")) / "lent.pth").write_text("\n".join(site.getsitepackages()))
    (work := tmp_path / "work").mkdir()
    for name in ("common", "engine", "decode"):
        (work / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    with Server("up", "--model", tiny, "--prefill", 0, program=[home / "bin/kvbaton"], cwd=work) as server:
        assert_greedy(tiny, [1, 2, 3], server.ready().tokens([1, 2, 3], 9))
        assert str(home) in " ".join(server.family()[0].cmdline())
        return {row["kernels"] for row in server.workers(1)}, server.output()


def test_from_a_git_url(source, tiny, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "all"]):
        subprocess.check_call(["git", "-C", source, *command])
    best, compiler = usable_instruction_sets()[-1], tmp_path / "cc"
    compiler.write_text(TWO_INSTRUCTION_SETS.format(best.replace("-", "_")))
    compiler.chmod(0o755)
    kernels, _ = serve(wheel_from(f"git+file://{source}", tmp_path, CC=str(compiler)), tiny, tmp_path)
    assert kernels == {f"cpu-{best}"}


def test_from_a_wheel_built_with_no_compiler(source, tiny, tmp_path):
    kernels, output = serve(wheel_from(source, tmp_path, CC=str(tmp_path / "absent")), tiny, tmp_path)
    assert kernels == {"torch"}
    assert "Install a C compiler" in output
