import runpy
import sys
from pathlib import Path

import pytest

from tests.support import interpreter


@pytest.mark.filterwarnings("ignore:`past_key_values`")  # the name that every supported transformers takes
def test_every_part_of_the_gpu_benchmark_runs_at_a_tiny_size(monkeypatch, capsys):
    interpreter.prepare(monkeypatch, programs=1)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--tiny"])
    code = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/gpu.py"))["main"]()
    table = capsys.readouterr().out
    assert code == 0, table
    for row in ("transformers", "SDPA", "deterministic", "FP8 cache", "latent", "by block", "FP8 experts"):
        assert row in table
    assert table.count("between steps") == 3
