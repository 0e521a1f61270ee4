"""`make bench`: its limits, its choice of setups, its turns and its verdicts."""

import json
import math
import os
import sys
from itertools import groupby
from pathlib import Path

import psutil
import pytest

from benchmarks.peers import __main__ as command
from benchmarks.peers import goodput, report, setups, targets, tuning
from benchmarks.peers.launch import Running
from benchmarks.peers.limits import Gauge, Limits, Work
from benchmarks.peers.record import Conditions, Measurement, Record, resume
from benchmarks.peers.setups import OURS, UNSPLIT, Bench, Server, Setup
from common.errors import UserError
from kvbaton.bench.serve.results import Slo

HERE = Path(__file__).parent
CONDITIONS = Conditions("a model", "a processor", [0, 1], Slo(1, 1))
SMOL = {
    "model_type": "llama", "vocab_size": 49152, "max_position_embeddings": 8192, "torch_dtype": "bfloat16",
    "tie_word_embeddings": True, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3,
}  # fmt: skip


def model(folder, **changes):
    (folder / "config.json").write_text(json.dumps(SMOL | changes))
    return folder


def run_of(*measurements):
    return [Measurement(server, "1", setup, "2026-01-01", figures) for server, setup, figures in measurements]


def outcomes(*measurements, **fields):
    record = Record(conditions=CONDITIONS, measurements=run_of(*measurements), **fields)
    return {
        (each.figure, each.against): (round(each.ratio.low, 2), each.outcome)
        for each in targets.verdicts(record)
    }


def test_a_models_work_follows_from_its_config(tmp_path):
    work = Work.of(model(tmp_path))
    assert work.weight_bytes == 2 * 134_515_008  # SmolLM2-135M's parameters
    assert round(work.flops(1024, 1) / 1024 / 1e6) == 248
    assert Setup("float32").kv_bytes(work) == 2 * Setup().kv_bytes(work) == 2 * 32_768 * 23_040
    # A token reads one row of an embedding that is not also the head.
    assert Work.of(model(tmp_path, tie_word_embeddings=False)) == work
    sizes = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32}
    larger = model(tmp_path, **sizes, num_attention_heads=15, num_key_value_heads=5, torch_dtype="float32")
    assert Work.of(larger).weight_bytes == 4 * 361_821_120
    with pytest.raises(UserError, match="Choose another --model"):
        Work.of(model(tmp_path, torch_dtype="int8"))


def test_the_gauge_keeps_its_highest_readings():
    gauge = Gauge(sorted(os.sched_getaffinity(0))[:1], 1 << 20)
    assert gauge.measure().arithmetic.endswith(("float32", "bfloat16"))
    gauge.limits = Limits(math.inf, 0, "")
    assert gauge.measure().bytes_per_s == math.inf
    gauge.limits = Limits(0, math.inf, "unmatched")
    assert gauge.measure().arithmetic == "unmatched"


def test_the_default_pair_is_held_to_the_better_peer_the_limits_and_the_unsplit_worker(tmp_path):
    found = outcomes(
        ("llama.cpp", "a", {"stream": 50, "prompt": 300, "pause": 400, "pause_ttft": 2000, "loop": 10}),
        ("llama.cpp", "b", {"stream": 80}),
        ("vllm", "a", {"stream": 40, "prompt": 450, "pause": 200, "pause_ttft": 3000}),
        (UNSPLIT, "a", {"stream": 999, "prompt": 600, "pause": 40, "pause_ttft": 2000}),
        (OURS, "a", {"stream": 100, "prompt": 583, "pause": 45, "pause_ttft": 2100, "loop": 18}),
        limits=Limits(34.5e9, 180e9, "float32"),
        work=Work.of(model(tmp_path)),
    )
    assert found == {
        ("stream", "the better peer"): (1.25, "met"),
        ("stream", "the measured bandwidth"): (0.78, "missed"),
        ("stream", "kvbaton unsplit"): (0.1, "missed"),
        ("prompt", "the better peer"): (1.3, "missed"),
        ("prompt", "the measured arithmetic"): (0.8, "met"),
        ("prompt", "kvbaton unsplit"): (0.97, "met"),
        ("loop", "llama.cpp only"): (1.8, "met"),
        ("pause", "the better peer"): (0.23, "met"),
        ("pause", "kvbaton unsplit"): (1.12, "missed"),
        ("pause_ttft", "the better peer"): (1.05, "missed"),
        ("pause_ttft", "kvbaton unsplit"): (1.05, "met"),
    }


@pytest.mark.parametrize(
    ("ours", "peer", "expected"),
    [
        ((1.0, 1.0), (0.5, 0.5), ["met", "not needed"]),
        ((1.3, 1.3), (1.0, 1.0), ["not needed", "met"]),
        ((1.0, 1.0), (0.6, 0.6), ["missed", "missed"]),
        ((1.0, 1.0), (0.4, 0.6), ["open", "missed"]),
        ((1.0, 1.0), (0.0, 0.4), ["met", "not needed"]),
        ((1.0, None), (0.6, 0.6), ["open", "open"]),
        ((0.0, 0.0), (0.0, 0.0), ["missed", "missed"]),
    ],
)
def test_goodput_needs_the_lower_of_two_rates_and_an_unsettled_search_may_leave_it_open(
    tmp_path, ours, peer, expected
):
    def figures(low, high):
        return {"goodput": low} | ({} if high is None else {"goodput_at_most": high})

    limits, work = Limits(1, 180e9, "float32"), Work.of(model(tmp_path))  # 70% is 1.2 requests a second
    found = outcomes((OURS, "a", figures(*ours)), ("vllm", "a", figures(*peer)), limits=limits, work=work)
    assert [outcome for _, outcome in found.values()] == expected


@pytest.mark.parametrize("capacity", [0, 0.1, 0.95, 1, 1.05, 7])
def test_a_search_brackets_the_goodput_after_every_trial(capacity):
    search, trials = goodput.Search.near(1, 1), 0
    while not search.settled:
        search.note(search.rate <= capacity)
        low, high = search.figures["goodput"], search.figures.get("goodput_at_most", math.inf)
        assert low <= capacity
        assert capacity < high * 1.0906 or not capacity
        trials += 1
    assert low == high
    assert trials == 2 if 0.92 < capacity < 1.09 else trials <= 10


def test_each_row_gets_the_best_type_option_and_chunk():
    speeds = {
        "float32": {"stream": 20, "prompt": 450, "loop": 80},
        "float16": {"stream": 30, "prompt": 300, "loop": 90},
        "bfloat16": {},  # dropped
        "float32, x": {"prompt": 500},
        "float16, x": {"stream": 25, "loop": 95},
    }

    def probe(setup, rows):
        if rows == ["pause"]:
            return {"pause": setup.chunk * {"float32": 4, "float16": 5}[setup.dtype]}
        return {row: speeds[str(setup)][row] for row in rows if speeds[str(setup)]}

    def choose(rows, itl_s):
        return {row: str(setup) for row, setup in tuning.choose(probe, ["x"], rows, Slo(10, itl_s)).items()}

    assert choose(["stream", "prompt", "loop", "pause", "goodput"], 0.5) == {
        "stream": "float16",
        "prompt": "float32, x",
        "loop": "float16, x",
        "pause": "float32, x, chunks of 128",
        "goodput": "float32, x, chunks of 64",
    }
    assert choose(["goodput"], 1.5) == {"goodput": "float32, x, chunks of 256"}
    assert choose(["goodput"], 0.001) == {"goodput": "float32, x, chunks of 32"}


def test_kvbaton_runs_with_its_defaults_but_does_not_speculate(tmp_path):
    bench = Bench(tmp_path, Work.of(model(tmp_path)), tmp_path, [0, 1])
    [program] = setups.SERVERS[OURS].programs(bench, Setup())
    assert [word for word in map(str, program.words) if word[:2] == "--"] == [
        "--model",
        "--speculative-algorithm=off",
        "--host",
        "--port",
    ]


def test_a_later_run_replaces_only_what_it_measured_and_only_under_the_same_conditions(tmp_path):
    first = run_of(("vllm", "a", {"stream": 90, "loop": 7, "goodput": 5, "goodput_at_most": 5}))
    Record(conditions=CONDITIONS, measurements=first).save(saved := tmp_path / "saved.json")
    record = resume(saved, CONDITIONS)
    record.add(run_of(("vllm", "b", {"stream": 30, "goodput": 6})))
    table = report.table(record)
    assert "| one stream, tokens/s | 30 |" in table
    assert "| 16 clients in a loop, tokens/s | 7 |" in table
    assert "| goodput, requests/s | 6 or more |" in table
    assert "in 2 runs" in table
    with pytest.raises(UserError, match="Leave out --add"):
        resume(saved, Conditions("a model", "a processor", [0, 1], Slo(1, 2)))


def test_the_first_releases_results_open():
    saved = HERE / "results_version_1.json"
    found = json.loads(saved.read_text())["conditions"]
    record = resume(saved, Conditions(found["model"], found["processor"], [0, 1], Slo(10, 0.5)))
    assert record.version == 2
    assert "| goodput, requests/s | 0.16 | 0.0934 | 0 | - | 0.781 |" in report.table(record)
    assert "| goodput, requests/s | the better peer | 4.88 | ≥ 2 | met |" in report.table(record)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command on stand-ins. Gives its status, its record, and the requests that they answered."""
    diary, fails_at = tmp_path / "diary", {}

    def stand_in(name):
        def programs(_, setup):
            label = f"{name} {setup}"
            return [
                setups._listening(
                    [sys.executable, HERE / "stand_in_server.py", label, fails_at.get(name, 0), diary]
                )
            ]

        return Server(name, name, programs, tuned=name == "vllm")

    def run(*flags, **failing):
        diary.write_text("")
        fails_at.update(failing)
        folders = "--model", model(tmp_path), "--cache", tmp_path, "--out", tmp_path
        options = command.parse(list(map(str, [*folders, *flags])))
        status = command.run(options)
        record = json.loads((tmp_path / "results.json").read_text())
        return status, record, [json.loads(line) for line in diary.read_text().splitlines()]

    for name in list(setups.SERVERS):
        monkeypatch.setitem(setups.SERVERS, name, stand_in(name))
    monkeypatch.setattr(command, "Gauge", lambda cores: Gauge(cores, 1 << 20))
    monkeypatch.setattr(Running, "disturbance", 0)  # other tests share the cores
    allowed = os.sched_getaffinity(0)
    yield run
    os.sched_setaffinity(0, allowed)


def test_servers_take_turns_while_the_others_are_stopped_and_one_that_fails_leaves_the_rest(bench):
    servers = "llama.cpp", UNSPLIT, OURS
    status, record, diary = bench("--servers", *servers, "--rows", "prompt", "stream", kvbaton=1024)
    streams, prompts = (
        [servers.index(each["name"].split()[0]) for each in diary if each["tokens"] == tokens]
        for tokens in ([16, 128], [1024, 1])
    )
    assert streams == [0, 1, 2, 1, 2, 0, 2, 0, 1]
    assert prompts == [0, 2, 2, 0, 2, 0]
    assert {state for each in diary for state in each["others"]} == {psutil.STATUS_STOPPED}
    assert len(pids := {each["pid"] for each in diary}) == 3
    assert not any(map(psutil.pid_exists, pids))
    assert status == 1
    assert [("prompt" in each["figures"], bool(each["error"])) for each in record["measurements"]] == [
        (True, False), (False, True), (True, False)
    ]  # fmt: skip


def test_a_peers_types_are_tried_once(bench):
    flags = "--servers", "vllm", "--rows", "prompt", "--rounds", 1
    first, second = (
        [name for name, _ in groupby(each["name"] for each in bench(*flags)[2])] for _ in range(2)
    )
    assert first[:3] == ["vllm float32", "vllm float16", "vllm bfloat16"]
    assert second == first[-1:]


def test_a_busy_machine_chooses_no_setup_and_is_named_under_the_table(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(Running, "disturbance", 0.4)
    with pytest.raises(UserError, match="other programs took 40%"):
        bench("--servers", "vllm", "--rows", "prompt")
    assert not (tmp_path / "tuning").exists()
    bench("--servers", OURS, "--rows", "prompt")
    assert "Other programs took 40% of the cores" in (tmp_path / "table.md").read_text()


def test_a_search_that_is_out_of_time_gives_each_server_one_trial_and_the_next_goes_on_from_there(
    bench, monkeypatch
):
    rates = []
    monkeypatch.setattr(goodput, "trial", lambda client, slo, rate: rates.append(rate) or True)
    monkeypatch.setattr(
        Gauge, "measure", lambda gauge: vars(gauge).update(limits=Limits(1e9, 1e11, "")) or gauge.limits
    )
    flags = "--servers", UNSPLIT, OURS, "--rows", "goodput", "--minutes", 0.01
    bench(*flags)
    status, record, _ = bench(*flags)
    assert [round(8 * math.log2(rate / rates[0]), 6) for rate in rates] == [0, 0, 1, 1]
    assert status == 0
    assert all("goodput_at_most" not in each["figures"] for each in record["measurements"])
