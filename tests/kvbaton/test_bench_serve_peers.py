"""How `make bench` turns its measurements into verdicts."""

import pytest

from benchmarks.peers import report
from benchmarks.peers.record import Conditions, Measurement, Record, resume
from common.errors import UserError
from kvbaton.bench.serve.results import Slo

CONDITIONS = Conditions("a model", "a processor", [0, 1], Slo(1, 1))


def recorded(*measurements):
    record = Record(conditions=CONDITIONS, measurements=[])
    for server, setup, figures in measurements:
        record.add(Measurement(server, "1", setup, "2026-01-01", figures))
    return record


def test_we_are_held_to_the_best_setup_of_the_best_peer():
    table = report.table(
        recorded(
            ("llama.cpp", "a", {"stream": 50, "pause": 400, "loop": 10, "goodput": 0}),
            ("llama.cpp", "b", {"stream": 80, "pause": 200}),
            ("vllm", "a", {"stream": 40, "pause": 300}),
            ("kvbaton", "a", {"stream": 84}),
            ("kvbaton-split", "a", {"stream": 999, "pause": 40, "loop": 20, "goodput": 0}),
        )
    )
    assert "| 80 | 40 | - | **84** | 999 | 1.05 | ≥ 1.1: missed |" in table
    assert "| 200 | 300 | - | - | **40** | 0.20 | ≤ 0.25: met |" in table
    assert "| 2.00 (llama.cpp only) | ≥ 1.5: met |" in table
    assert "| both are 0 | ≥ 2: missed |" in table


def test_a_later_run_replaces_only_what_it_measured_and_only_under_the_same_conditions(tmp_path):
    recorded(("vllm", "a", {"stream": 90, "loop": 7, "goodput": 5})).save(saved := tmp_path / "saved.json")
    record = resume(saved, CONDITIONS)
    record.add(Measurement("vllm", "1", "a", "2026-01-02", {"stream": 30}), ["stream", "goodput"])
    assert not report.best(record, "goodput")
    assert (report.best(record, "stream"), report.best(record, "loop")) == ({"vllm": 30}, {"vllm": 7})
    with pytest.raises(UserError, match="Leave out --add"):
        resume(saved, Conditions("a model", "a processor", [0, 1], Slo(1, 2)))
