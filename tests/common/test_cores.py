"""Limits, read from a made-up /proc and cgroup tree, on a made-up machine of 64 cores."""

import os

import psutil
import pytest
import torch

from common.host import cgroups
from common.host.cores import usable_cores
from common.settings import WorkerSettings
from engine.kernels.memory import total_memory
from engine.runner.loading import load

V2, V1 = "cgroup2 cgroup2 rw", "cgroup cgroup rw,cpu,cpuacct"


@pytest.fixture
def contain(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(48), raising=False)

    def contain(membership, kind, files, root="/"):
        (tmp_path / "cgroup").write_text(f"9:name=systemd:/other\n{membership}\n")
        (tmp_path / "mountinfo").write_text(
            "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"2 1 0:33 {root} {tmp_path}/the\\040groups rw shared:4 - {kind}\n"
        )
        for name, text in files.items():
            (path := tmp_path / "the groups" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    return contain


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50000}


@pytest.mark.parametrize(
    ("membership", "kind", "files", "root", "cores"),
    [
        ("0::/", V2, {"cpu.max": "max 100000"}, "/", 48),
        ("0::/", V2, {"cpu.max": "250000 100000"}, "/", 3),
        ("0::/", V2, {"cpu.max": "1000 100000"}, "/", 1),
        ("0::/pod/a:b", V2, {"pod/cpu.max": "400000 100000", "pod/a:b/cpu.max": "max 100000"}, "/", 4),
        ("0::/pod/a", V2, {"pod/a/cpu.max": "500000 100000", "pod/b/cpu.max": "1000 100000"}, "/", 5),
        ("3:cpu,cpuacct:/", V1, v1(".", -1), "/", 48),
        ("3:cpu,cpuacct:/docker/1f", V1, v1(".", 100000), "/docker/1f", 2),
        ("3:cpu,cpuacct:/docker/1f/job", V1, v1(".", 400000) | v1("job", 300000), "/docker/1f", 6),
        ("3:cpu,cpuacct:/pod/a", V1, v1("pod", 350000) | v1("pod/a", -1), "/", 7),
    ],
)
def test_the_least_of_the_quotas_and_the_affinity_binds(contain, membership, kind, files, root, cores):
    contain(membership, kind, files, root)
    assert usable_cores() == cores


def test_a_system_with_no_cgroups(contain):
    assert usable_cores() == 48


@pytest.mark.parametrize(("threads", "expected"), [(None, 1), (2, 2)])
def test_a_lone_worker_keeps_to_its_quota_unless_told(contain, tiny, request, monkeypatch, threads, expected):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    monkeypatch.setattr("engine.runner.loading._default_threads", lambda: 2)
    contain("0::/", V2, {"cpu.max": "100000 100000"})
    loaded = load(WorkerSettings(model=str(tiny), device="cpu", kv_cache_tokens=64, threads=threads))
    assert loaded.runner.model.kernels._threads == expected


@pytest.mark.parametrize(
    ("membership", "kind", "files"),
    [
        ("0::/pod/a", V2, {"pod/memory.max": 1 << 20, "pod/a/memory.max": "max"}),
        ("4:memory:/pod/a", "cgroup cgroup rw,memory", {"pod/a/memory.limit_in_bytes": 1 << 20}),
    ],
)
def test_a_nested_limit_on_memory_binds_too(contain, membership, kind, files):
    contain(membership, kind, files)
    assert total_memory(torch.device("cpu")) == 1 << 20
