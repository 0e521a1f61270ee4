"""`make bench-speculation`: its arithmetic, its turns, its verdicts and its JSON."""

import json
import os
import random
from pathlib import Path

import msgspec
import pytest

from benchmarks.peers import setups
from benchmarks.peers.launch import Running
from benchmarks.speculation import __main__ as command
from benchmarks.speculation import measure, prompts, report
from benchmarks.speculation.ratios import Ratio, paired, rate
from benchmarks.speculation.record import Drafts, Record, Result, Sample, Series, resume
from benchmarks.speculation.rows import ROWS
from common.errors import UserError
from kvbaton.bench.serve.client import Timing, Usage

VERSION_1 = Path(__file__).parent / "speculation_version_1.json"


def samples(*seconds, answers="same"):
    return [Sample(100, each, 0.25, answers, 0.9) for each in seconds]


def series(server, setup, *seconds, **fields):
    return Series(server, f"{server} 1", setup, samples(*seconds), **fields)


def result(*peers):
    off, on = (
        series(setups.OURS, "off", 3, 6, 3),
        series(setups.OURS, "on", 1, 2, 1, drafts=Drafts(2400, 210)),
    )
    return Result("a model", "a processor", [0, 1], "2026-01-01", "digest", off, on, list(peers))


def test_a_rate_is_all_tokens_over_all_seconds():
    assert rate(samples(1, 3)) == 50


def test_a_slow_spell_that_hits_both_servers_leaves_the_interval_alone():
    assert paired(samples(1, 5, 2, 9), samples(2, 10, 4, 18)) == pytest.approx((2, 2, 2))


@pytest.mark.parametrize("count", [3, 12])
def test_the_interval_holds_the_true_ratio_in_95_runs_of_100(count):
    draw, held = random.Random(0), 0
    for _ in range(1000):
        spells = [draw.lognormvariate(0, 0.25) for _ in range(count)]
        ours, theirs = ([each * cost * draw.lognormvariate(0, 0.1) for each in spells] for cost in (1, 2))
        ratio = paired(samples(*ours), samples(*theirs))
        held += ratio.low <= 2 <= ratio.high
    assert 930 <= held <= 970


def test_a_target_is_met_or_missed_only_by_the_whole_interval():
    assert [Ratio(1, 0.9, 1.1).outcome(each) for each in (0.9, 0.98, 1.05, 1.2)] == [
        "met", "open", "open", "missed"
    ]  # fmt: skip


def test_a_sample_counts_tokens_and_not_chunks_from_the_first_token_to_the_last():
    timings = [
        Timing(0, sent=10, chunks=[10.5, 11], usage=Usage(completion_tokens=9)),
        Timing(0, sent=10.25, chunks=[11, 12, 12.5], usage=Usage(completion_tokens=3)),
    ]
    sample = measure.sample_of(["say a b c d", "go on"], ["a b c d e f", "yes"], timings)
    assert (sample.tokens, sample.seconds, sample.first_token_s, sample.copied) == (10, 2, 0.5, 0.25)
    assert sample.answers != measure.sample_of(["", ""], ["a b c d e f", "no"], timings).answers
    with pytest.raises(UserError, match="in one piece"):
        measure.sample_of([""], ["a b"], [Timing(0, chunks=[1], usage=Usage(completion_tokens=2))])


@pytest.mark.parametrize("prefix, labels", [("llamacpp", ""), ("vllm", '{engine="0",model_name="a b"}')])
def test_a_peers_drafts_come_from_its_metrics(prefix, labels):
    counts = {"draft_tokens": 40, "accepted_tokens": 30, "drafts": 5, "accepted_tokens_per_pos": 4}
    names = {f"{prefix}:spec_decode_num_{name}_total": count for name, count in counts.items()}
    text = "".join(f"# TYPE {name} counter\n{name}{labels} {count}.0\n" for name, count in names.items())
    assert measure.peer_drafts(text) - Drafts(4, 1) == Drafts(36, 29)


def test_the_table_judges_against_off_and_the_fastest_peer_that_ran():
    peers = [
        series("llama.cpp", "short", 2, 4, 2),
        series("vllm", "long", 1.1, 2.2, 1.1, disturbance=0.3),
        series("llama.cpp", "broken", 0.1, error="HTTP 500"),
    ]
    table = report.table(Record(rows={"edit": result(*peers)}))
    assert "| kvbaton 1 + 1 | on | 75.0 | 250 | 2,400 | 210 |" in table
    assert "| off | 3.000 | 3.000 to 3.000 | ≥ 2.5 | met |" in table
    assert "| the better peer, vLLM | 1.100 | 1.100 to 1.100 | ≥ 1.2 | missed |" in table
    assert "llama.cpp (broken) failed: HTTP 500." in table
    assert "took 30% of the cores from vLLM (long)" in table
    assert "| llama.cpp only | 2.000 |" in report.table(Record(rows={"edit": result(peers[0], peers[2])}))


def test_a_changed_answer_or_a_failed_peer_fails_the_run():
    changed = result()
    changed.on.samples[1].answers = "another"
    assert "changed kvbaton's text in 1 of 3 samples" in report.table(Record(rows={"edit": changed}))
    broken = result(series("vllm", "any", error="it exited"))
    assert [each.failed for each in (result(), changed, broken)] == [False, True, True]


def test_version_1_opens_and_is_saved_as_it_was(tmp_path):
    record = resume(VERSION_1)
    record.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(VERSION_1.read_text())
    assert "| off | 3.000 |" in report.table(record)


@pytest.mark.parametrize(
    "stored, cause",
    [
        (b'{"version": 2, "rows": []}', "has format 2, not 1"),
        (b"{}", "missing required field `version`"),
        (b"\xff", "cannot add"),
        (msgspec.json.encode(Record(rows={"edit": result(series("vllm", "", 0.0))})), "seconds"),
    ],
    ids=["later", "foreign", "binary", "no time"],
)
def test_results_that_cannot_be_added_to_are_refused(tmp_path, stored, cause):
    (tmp_path / "results.json").write_bytes(stored)
    with pytest.raises(UserError, match=f"{cause}.*Leave out --add"):
        resume(tmp_path / "results.json")


def test_flags_choose_the_peers_and_their_setups_and_the_rest_go_to_our_server():
    def asked(*arguments):
        return command.as_asked(ROWS["edit"], command.parse(list(arguments)))

    assert [server for server, _ in asked().peers] == list(setups.PEERS)
    assert asked("--every-setup").peers == ROWS["edit"].peers
    assert asked("--peers", "llama.cpp").peers == ROWS["edit"].peers[:1]
    row = asked("--peers", "--speculative-algorithm", "ngram", "--samples", "4")
    assert (row.peers, row.flags, row.samples) == ((), ("--speculative-algorithm", "ngram"), 4)
    with pytest.raises(SystemExit):
        asked("--samples", "2")


def test_a_default_run_of_edits_repeats_no_text(tmp_path):
    edits = prompts.edits(tmp_path)
    assert len({each.partition("\n\n")[2] for each in edits}) == len(edits) > ROWS["edit"].samples


def test_real_pairs_take_turns_forwards_and_backwards_and_add_to_earlier_rows(talker, tmp_path, monkeypatch):
    turns, take_turn, allowed = [], measure.Contender.take_turn, os.sched_getaffinity(0)

    def noted(contender, requests):
        turns.append((contender.series.setup == "off", requests[0][1]))
        take_turn(contender, requests)

    monkeypatch.setattr(measure.Contender, "take_turn", noted)
    monkeypatch.setattr(Running, "disturbance", 0)  # other tests share the cores
    monkeypatch.setattr(command, "weights", lambda _: talker)
    row = ROWS["prose"]._replace(prompts=lambda _: ["Hello", "Goodbye"], max_tokens=48, temperature=0)
    monkeypatch.setitem(ROWS, "prose", row)
    (tmp_path / "results.json").write_bytes(VERSION_1.read_bytes())
    flags = "--rows", "prose", "--samples", 3, "--add", "--cache", tmp_path, "--out", tmp_path
    drafter = "--speculative-algorithm=standalone", "--speculative-num-draft-tokens=3"
    arguments = [*map(str, flags), *drafter, f"--speculative-draft-model-path={talker}"]
    try:
        assert command.run(command.parse(arguments)) == 0
    finally:
        os.sched_setaffinity(0, allowed)
    assert turns == [(True, 0), (False, 0), (False, 1), (True, 1), (True, 2), (False, 2)]
    rows = resume(tmp_path / "results.json").rows
    assert list(rows) == ["edit", "prose"]
    first, second, third = (each.answers for each in rows["prose"].on.samples)
    assert first == third != second
    # The model drafts for itself, so 3 tokens in 4 are drafts. The untimed request's would add a third.
    drafts, tokens = rows["prose"].on.drafts, sum(each.tokens for each in rows["prose"].on.samples)
    assert 0.6 * tokens < drafts.tokens_accepted <= drafts.tokens_drafted < 0.85 * tokens
    assert "with and without speculation in all 3 samples" in (tmp_path / "table.md").read_text()
