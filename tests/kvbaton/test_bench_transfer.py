"""That the benchmark reports truly. No test here judges a speed."""

import json
import subprocess

import pytest

from kvbaton.bench.flags import byte_count
from kvtransfer import Transport
from kvtransfer.bench.reader import Case, Reader, local_source
from kvtransfer.bench.session import Side
from tests.support.forked import run_forked
from tests.support.processes import KVBATON, free_port

BENCH = [*KVBATON, "bench", "transfer"]
SMALL = ["--page-bytes", "4KiB,10001", "--total-bytes", "100k", "--concurrency", "1", "3", "--rounds", "2"]
LIMITS = {"tcp": "plain socket", "shm": "memcpy", "mooncake": "plain socket", "nixl": "memcpy"}


def bench(*flags):
    return run_forked("bench", "transfer", *flags)


def results_of(run):
    if "Install kvbaton's" in run.stderr:
        pytest.skip(run.stderr)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert report["version"] == 1
    return report["results"]


@pytest.mark.parametrize("backend", LIMITS)
def test_json_has_each_case_with_its_path_and_limit(backend):
    results = results_of(bench("--backend", backend, "--json", *SMALL))
    cases = [(row["page_bytes"], row["total_bytes"], row["concurrency"]) for row in results]
    assert cases == [(4096, 102400, 1), (4096, 102400, 3), (10001, 110011, 1), (10001, 110011, 3)]
    for row in results:
        assert (row["backend"], row["verified"], row["limit"]) == (backend, True, LIMITS[backend])
        assert row["path"].startswith(backend)
        assert 0 < row["p50_ms"] <= row["p99_ms"]
        assert min(row["gb_per_s"], row["limit_gb_per_s"], row["reader_cores"]) > 0
    assert results[0]["gb_per_s"] == pytest.approx(102400 / results[0]["p50_ms"] / 1e6)


@pytest.mark.gpu
def test_gpu_memory_on_every_backend_that_loads():
    run = subprocess.run([*BENCH, "--device", "cuda", "--json", *SMALL], capture_output=True, text=True)
    assert {(row["device"], row["verified"]) for row in results_of(run)} == {("cuda", True)}
    assert not json.loads(run.stdout)["left_out"].keys() & {"tcp", "shm"}


def test_one_wrong_byte_is_seen(monkeypatch):
    real = Transport.read

    def short(self, peer, pieces):
        return real(self, peer, [*pieces[1:], pieces[0]._replace(size=pieces[0].size - 8)])

    with local_source(Side()) as connection:
        reader = Reader(connection, Side(), "tcp", 1 << 16)
        with reader.transport:
            assert reader.measure(Case(4096, 16, 1), 1).verified
            monkeypatch.setattr(Transport, "read", short)
            assert not reader.measure(Case(4096, 16, 1), 1).verified


def test_a_models_handoff_as_a_table_and_a_plot(smollm, tmp_path):
    run = bench(
        "--backend", "shm", "tcp", "--model", smollm, "--prompt-tokens", 100, "--plot", tmp_path / "a.png"
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("360 KiB") == run.stdout.count("112 tokens are 2.461 MiB") == 2
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_one_listener_serves_reader_after_reader():
    address = f"127.0.0.1:{free_port()}"
    with subprocess.Popen([*BENCH, "--listen", address], stdout=subprocess.PIPE) as listener:
        try:
            listener.stdout.readline()
            for backend in ("tcp", "auto"):
                assert all(
                    row["verified"]
                    for row in results_of(bench("--connect", address, "--backend", backend, "--json", *SMALL))
                )
        finally:
            listener.kill()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend ucx", "Choose from"),
        ("--backend tcp --require-rdma", "never uses it"),
        ("--connect 127.0.0.1:{closed}", "--listen"),
        ("--plot figure.doc", ".png"),
        ("--prompt-tokens 5", "needs --model"),
        ("--page-bytes 1 --total-bytes 1GiB", "larger pages"),
        ("--backend tcp --page-bytes 1GiB --total-bytes 9999GiB", "are free"),
        ("--page-bytes 1.5MB", "not a size"),
    ],
)
def test_bad_input(flags, message):
    run = bench(*flags.format(closed=free_port()).split())
    assert run.returncode
    assert message in run.stderr
    assert "Traceback" not in run.stderr


def test_sizes_as_people_type_them():
    assert {byte_count(text) for text in ("2097152", "2MiB", "2mb", "2M", "2048k", "2097152B")} == {2 << 20}
