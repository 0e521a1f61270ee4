"""The command, against a real server with SmolLM2's tokenizer and tiny seeded weights."""

import json
import re
import shutil
from pathlib import Path

import pytest

from common import hub
from common.errors import UserError
from kvbaton.cli.commands import COMMANDS
from kvbaton.cli.main import build_parser
from tests.support.forked import ForkedServer, run_forked
from tests.support.processes import free_port

KEY = "the-key"
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
}


def bench(*words):
    COMMANDS["bench serve"].run(build_parser().parse_args(["bench", "serve", *map(str, words)]))


@pytest.fixture(scope="module")
def url(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for name in hub.SMALL_FILES:
        if (smollm / name).exists():
            shutil.copyfile(smollm / name, folder / name)
    (folder / "config.json").write_text(json.dumps(hub.read_json(smollm / "config.json") | TINY))
    model = "--model", folder, "--load-format=dummy", "--served-model-name=tiny", "--kv-cache-tokens=8192"
    with ForkedServer("up", "--prefill=0", "--threads=1", "--api-key", KEY, *model) as server:
        yield server.ready().url


@pytest.fixture
def measure(url, capsys):
    def measure(line, *more):
        capsys.readouterr()
        bench("--url", url, "--api-key", KEY, "--json", *line.split(), *more)
        return json.loads(capsys.readouterr().out)

    return measure


def counts(run):
    return [run[name] for name in ("requests", "failed", "input_tokens", "cached_tokens", "output_tokens")]


def test_lengths_are_exact_and_no_run_finds_another_in_the_cache(url):
    line = f"--url {url}/v1 --api-key {KEY} --requests 4 --input-tokens 40 600 --output-tokens 5 --json"
    loads = "--concurrency", "1", "3", "--rate", "50"
    printed = run_forked("bench", "serve", *line.split(), *loads).stdout
    report = json.loads(printed)
    assert (report["version"], report["model"], report["goodput"]) == (1, "tiny", None)
    assert [(run["concurrency"], run["rate"]) for run in report["runs"]] == [(1, None), (3, None), (None, 50)]
    assert [counts(run) for run in report["runs"]] == [[4, 0, 1280, 0, 20]] * 3
    assert KEY not in printed


def test_each_prefix_is_computed_once(measure):
    [run] = measure("--requests 6 --prefix-tokens 64 --prefixes 2 --input-tokens 8 --output-tokens 2")["runs"]
    assert counts(run) == [6, 0, 6 * 72, 4 * 64, 12]


def test_a_chat_carries_its_history(measure):
    [run] = measure("--requests 3 --turns 3 --input-tokens 100 --output-tokens 4")["runs"]
    assert run["input_tokens"] > 100 + 200 + 300
    assert run["cached_tokens"] >= 100 + 200
    assert run["output_tokens"] == 12


def test_a_trace_keeps_its_times_and_shared_blocks_when_scaled(measure, tmp_path):
    rows = [(0, 1100, [7, 8, 9]), (500, 1300, [7, 8, 10]), (600, 9000, [])]
    lines = [
        json.dumps({"timestamp": at, "input_length": size, "output_length": 24, "hash_ids": blocks})
        for at, size, blocks in rows
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(lines))
    [run] = measure("--trace-scale 0.125 --requests 2 --trace", trace)["runs"]
    assert (run["requests"], run["input_tokens"], run["output_tokens"], run["rate"]) == (2, 138 + 162, 6, 2)
    assert run["duration_s"] > 0.5
    [run] = measure("--trace-scale 0.125 --concurrency 1 --trace", trace)["runs"]
    assert counts(run) == [3, 1, 300, 128, 6]
    assert next(iter(run["errors"])).startswith("HTTP 400")


@pytest.mark.parametrize(
    ("name", "text", "output_tokens"),
    [
        ("prompts.TXT", "\ufeffone two\r\n\r\nthree\r\n", 4),
        ("prompts.json", '[{"prompt": "one two", "max_tokens": 5},\n {"prompt": "three"}]', 7),
        ("prompts.jsonl", '{"Prompt": "one two", "max_tokens": 5}\n\n{"prompt": "three", "id": 1}', 7),
    ],
)
def test_a_file_of_prompts_is_sent(measure, tmp_path, name, text, output_tokens):
    (tmp_path / name).write_text(text)
    [run] = measure("--output-tokens 2 --prompts", tmp_path / name)["runs"]
    assert counts(run) == [2, 0, 3, 0, output_tokens]


def test_saved_runs_are_shown_and_drawn_together(measure, tmp_path, capsys):
    labels = {"[/bold] $x^$": "--ttft-slo 60", "_strict": "--itl-slo 0.001ms"}
    reports = [measure(f"--requests 8 --output-tokens 3 {slo} --label", name) for name, slo in labels.items()]
    assert reports[0]["goodput"] in [run["rate"] for run in reports[0]["runs"]]
    assert reports[1]["goodput"] == 0
    for place, report in enumerate(reports):
        (tmp_path / f"{place}.json").write_text(json.dumps(report))
    bench("--compare", tmp_path / "0.json", tmp_path / "1.json", "--plot", tmp_path / "both.svg")
    printed, drawn = capsys.readouterr().out, (tmp_path / "both.svg").read_text()
    assert all(label in printed and label in drawn for label in labels)
    assert re.search("Goodput: at least .*Goodput: 0", printed, re.DOTALL)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "HTTP 401.*--api-key"),
        (f"--api-key {KEY} --model other", "HTTP 404.*--model"),
        (f"--api-key {KEY} --input-tokens 2000 --requests 2", "every request failed.*HTTP 400"),
    ],
)
def test_a_refusal_is_explained(url, line, message):
    with pytest.raises(UserError, match=message):
        bench("--url", url, *line.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "cannot learn the model.*refused"),
        ("--trace t --turns 2", "Leave out --turns"),
        ("--trace-scale 0.5", "needs --trace"),
        ("--plot a.gif", "give a file ending in"),
        ("--prompts a.csv", "give a .txt file"),
        ("--prompts a.jsonl", "line 1: .*`prompt`"),
        ("--compare a.jsonl", "is in format 2"),
        ("--compare b.json", "Give a file that"),
    ],
)
def test_bad_input_is_explained(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text('{"version": 2}')
    Path("b.json").write_text('{"version": 1, "results": []}')
    with pytest.raises(UserError, match=message):
        bench("--url", f"127.0.0.1:{free_port()}", *line.split())


@pytest.mark.parametrize(
    "line", ["--input-tokens 9-3", "--output-tokens 0", "--rate nan", "--itl-slo 5min", "--extra-body [1]"]
)
def test_a_bad_value_is_named(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench(*line.split())
    assert f"{line.split()[0]}: {line.split()[1]!r} is not" in capsys.readouterr().err
