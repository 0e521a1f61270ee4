"""What a worker asks of its card, while it starts and in each step."""

import pytest

from engine.models.families import known_families
from tests.fake_cuda import assert_none
from tests.fake_cuda.cases import CASES, WITHOUT_A_CASE
from tests.fake_cuda.gpu import Did, on_the_device, starved

LAYERS = ("engine/models/layers/attention.py", "engine/models/layers/mlp.py")
DRAFTER = "engine/runner/drafts.py"


def replays_and_syncs(events):
    """Without a draft model's replays."""
    return [
        each.did
        for each in events
        if each.did is Did.SYNC or (each.did is Did.REPLAY and not each.under(DRAFTER))
    ]


def test_placement_and_the_rules_of_capture(record):
    assert_none(record.faults)


def test_no_step_waits_for_the_compiler(record):
    assert_none(each.variant for each in record.serving if each.did is Did.COMPILE)


def test_no_step_meets_an_untuned_decision(record):
    assert_none(record.untuned)


def test_every_candidate_is_launched(record):
    assert_none([] if record.case.settings.get("deterministic") else record.untried)


def test_grids_fill_the_card(record):
    # --deterministic gives up dividing a sum among programs.
    found = [] if record.case.settings.get("deterministic") else starved(record.serving, record.case.card)
    assert_none(found)


@pytest.mark.parametrize(
    "step", ["one stream", "64 streams", "256 streams with top_p and scores", "penalized streams"]
)
def test_a_decode_step_queues_the_next_before_it_waits(record, step):
    first, second = map(replays_and_syncs, record.steps[step])
    assert (first, second) == ([Did.REPLAY, Did.REPLAY, Did.SYNC], [Did.SYNC])


@pytest.mark.parametrize("step", ["256 streams with top_p and scores", "penalized streams"])
def test_sampling_makes_few_launches_and_no_noise_on_the_host(record, step):
    events = [each for each in record.steps[step][0] if each.under("engine/sampling/")]
    assert 0 < len(on_the_device(events)) <= 6
    if "top_p" in step:  # noise would not fit beside a draw's settings
        assert 0 < sum(each.size for each in events if each.did is Did.UPLOAD) <= 256 * 128


@pytest.mark.cases("deepseek-v3-tp8-nextn-h100")
@pytest.mark.parametrize("step", ["one stream", "64 streams", "256 streams with top_p and scores"])
def test_a_deepseek_layer_makes_at_most_20_launches(record, step):
    """From where one layer of experts begins its attention to where the next does, collectives included."""
    graph = next(each.recorded for each in record.steps[step][0] if each.did is Did.REPLAY)
    attends = [each.under("engine/models/layers/attention.py") for each in graph]
    _, first, second = (at for at in range(1, len(graph)) if attends[at] and not attends[at - 1])
    assert len(graph[first:second]) <= 20, "\n".join(map(repr, graph[first:second]))


@pytest.mark.cases("tp8-off-b200")
def test_a_graph_can_sum_through_symmetric_memory(record):
    names = {each.name for each in on_the_device(record.steps["64 streams"][0])}
    assert "symm_mem::multimem_all_reduce_" in names


@pytest.mark.parametrize("step", ["short prompts", "mixed steps"])
def test_short_steps_replay_a_graph(record, step):
    for events in record.steps[step]:
        assert replays_and_syncs(events) == [Did.REPLAY, Did.SYNC]
        assert_none(each for each in events if each.under(*LAYERS))


def test_a_step_waits_only_once(record):
    for step, runs in record.steps.items():
        # Penalties are made on the host, so they wait for a model's drafts too.
        steered = step in ("verifying with penalties", "verifying the most")
        allowed = 2 if steered and record.case.algorithm != "ngram" else 1
        for events in runs:
            assert len(syncs := [each for each in events if each.did is Did.SYNC]) == allowed, (step, syncs)


def test_every_family_has_a_case():
    assert {case.config["architectures"][0] for case in CASES} == set(known_families()) - WITHOUT_A_CASE
