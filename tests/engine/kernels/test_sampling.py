"""Each set's sampler against the oracle's, token for token."""

import math

import numpy as np
import pytest
import torch

from common.messages import Job, Sampling
from engine.kernels import sampling as definition
from engine.kernels.draws import NONE, RECORD, Record, Steer
from engine.kernels.triton import sampling as on_gpu
from engine.sampling.sampler import choose, score
from engine.scheduler.step import Draw, History
from tests.engine.kernels.subjects import CPU_CASES, F32, INTERPRETED_32, ORACLE, only_on

SETS = [
    *(case for case in CPU_CASES if case[1] == F32),
    INTERPRETED_32,
    pytest.param(("cuda", F32), marks=pytest.mark.gpu),
]
pytestmark = [only_on(*SETS), pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # numpy's, of NaN

PENALTIES = {"repetition_penalty": 1.7, "frequency_penalty": 0.3, "presence_penalty": -0.5}
SETTINGS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1.5, "top_p": 0.9},
    {"temperature": 1.0, "top_p": 0.02},
    {"temperature": 2.0, "top_k": 700, "top_p": 0.3},
    {"temperature": 3.0, "min_p": 0.3},
    {"temperature": 3.0, "top_k": 12, "top_p": 0.6, "min_p": 0.5},
    {"temperature": 5.0, "top_p": 0.0},
    {"logit_bias": {4: 100.0, 5: 99.0}, "min_tokens": 2**20},
    {"temperature": 0.5, "top_k": 40, "logit_bias": {0: 2.0, 9: -3.0}, **PENALTIES},
]


def draws_for(logits, settings=SETTINGS, top=3):
    """A history holds its row's likeliest tokens, so that penalties change the answer."""
    rows = []
    for row, likeliest in enumerate(logits.nan_to_num().topk(min(1500, logits.shape[1])).indices.tolist()):
        sampling = Sampling(**settings[row % len(settings)], seed=2**64 - 1 - row)
        job = Job("", likeliest[::2], 2**21, sampling, frozenset([4]))
        history = History(job, likeliest[:40:3] * 2, len(job.prompt)) if sampling.steers else None
        rows.append([Draw(sampling, row % 3, 1000 * row, [None, 0, top][row % 3], history)])
    return rows


def samples(kernels, logits, rows):
    drawn = choose(kernels, logits, rows)
    on_device = drawn.tokens.tolist()  # which also waits for the results
    assert [each.token for each in drawn.samples()] == on_device
    return drawn.samples()


def assert_same_scores(ours, expected):
    assert [each is None for each in ours] == [each is None for each in expected]
    for one, other in zip(filter(None, ours), filter(None, expected), strict=True):
        assert [token for token, _ in one.top] == [token for token, _ in other.top]
        values = ([each.logprob, *dict(each.top).values()] for each in (one, other))
        assert next(values) == pytest.approx(next(values), abs=1e-4)


def assert_agrees(subject, logits, rows):
    on_device = logits.to(subject.device, copy=True)
    ours, expected = samples(subject.kernels, on_device, rows), samples(ORACLE, logits, rows)
    assert [each.token for each in ours] == [each.token for each in expected]
    assert_same_scores([each.score for each in ours], [each.score for each in expected])
    torch.testing.assert_close(on_device.cpu(), logits, atol=0, rtol=0, equal_nan=True)
    return ours


def interpreted(subject):
    return subject.kernels.name == "triton" and subject.device.type == "cpu"


def test_every_setting_in_one_batch(subject):
    # More blocks than are read at once, and a last one that is not full.
    shape = (
        (len(SETTINGS), 4501)
        if interpreted(subject)
        else (2 * len(SETTINGS), 151_936 if subject.device.type == "cuda" else 20_001)
    )
    logits = torch.randn(shape) * 2
    assert_agrees(subject, logits, draws_for(logits, top=3 if interpreted(subject) else 20))


def test_equal_logits_pass_a_filter_together_and_are_listed_in_order(subject):
    logits = (
        (torch.randn(5 if interpreted(subject) else 200, 601) - 2).round().clamp(max=0)
    )  # with both zeros
    settings = [{}, *({"temperature": 4.0} | each for each in ({"top_k": 3}, {"top_k": 60}, {"top_p": 0.3}))]
    assert_agrees(subject, logits, draws_for(logits, [*settings, {"temperature": 1.0, "min_p": 1.0}], top=8))


@pytest.mark.parametrize("limits", [(3, 1.0), (6, 0.45)])
def test_top_k_and_top_p_within_it_end_at_exactly_their_last_token(subject, limits):
    """At this temperature each token that passes is about as likely as any other."""
    logits = torch.randn(1, 1100) - 2.5
    wanted = set(logits[0].topk(3).indices.tolist())
    draws = [Draw(Sampling(100.0, *limits), choice, 0) for choice in range(10, 20)]
    assert {each.token for each in assert_agrees(subject, logits, [draws])} == wanted


def test_broken_logits_give_a_token_of_the_vocabulary_and_scores_that_json_can_hold(subject):
    logits = torch.randn(6, 7)
    logits[0], logits[1], logits[2] = math.nan, -math.inf, math.inf
    logits[3, 2], logits[4, 5], logits[5, :6] = math.nan, math.inf, -math.inf
    plain = assert_agrees(subject, logits.repeat(1, 40), [[Draw(Sampling(), 0, 0)]] * 6)
    assert [each.token for each in plain[4:]] == [5, 6]
    for sampling in (Sampling(), Sampling(1e-5, 3, 0.5, min_p=0.1, **PENALTIES)):
        history = History(Job("", [2, 5], 9, sampling), [2, 5, 6]) if sampling.steers else None
        found = assert_agrees(subject, logits, [[Draw(sampling, 0, 0, 2, history)]] * 6)
        assert all(0 <= each.token < 7 for each in found)
        assert [each.score.logprob for each in found] == [-9999] * 5 + [0]
        assert [found[4].token, found[5].score.top] == [5, [(6, 0), (0, -9999)]]


def test_a_draw_has_the_same_bits_in_any_company(subject, monkeypatch):
    monkeypatch.setattr(on_gpu, "DRAWS_AT_ONCE", 2)
    logits = torch.randn(3, 700 if interpreted(subject) else 50_001).to(subject.device)
    rows = [
        [first._replace(top_scores=1 + row, position=at) for at in range(1 + row % 2)]
        for row, [first] in enumerate(draws_for(logits, [SETTINGS[3], SETTINGS[-1]]))
    ]
    alone = [
        samples(subject.kernels, logits[row : row + 1].clone(), [[draw]])[0]
        for row, draws in enumerate(rows)
        for draw in draws
    ]
    assert samples(subject.kernels, logits, rows) == alone


def test_given_tokens_are_scored(subject):
    logits, tokens = torch.randn(3, 515) * 4, [0, 514, 256]
    ours = score(subject.kernels, logits.to(subject.device), tokens, 2)
    assert ours.tokens.tolist() == tokens
    assert_same_scores(ours.scores(), score(ORACLE, logits, tokens, 2).scores())
    expected = logits.log_softmax(1)[range(3), tokens].tolist()
    assert [each.logprob for each in ours.scores()] == pytest.approx(expected, abs=1e-4)


def test_short_and_long_waits_are_the_oracles(subject):
    """Two tokens' logits are set so that their race is a dead heat, and then a thousandth either way."""
    draw = Record(*RECORD.unpack(RECORD.pack(7, 3, 1, 0, NONE, NONE, 0, 1.0, 1.0, 0.0, *Steer())))
    waits = definition.waits(draw, torch.arange(2000))
    order, logits = waits.argsort(), torch.full((6, 2000), -math.inf)
    pairs = [
        order[[0, -1]],
        order[[110, 140]],
        order[[1, 1000]],
    ]  # the second straddles Triton's two formulas
    for row, (pair, lead) in enumerate((pair, lead) for pair in pairs for lead in np.eye(2) * 1e-3):
        logits[row, pair] = waits[pair].log() + torch.from_numpy(lead).float()
    found = assert_agrees(subject, logits, [[Draw(Sampling(1.0, seed=7), 1, 3)]] * 6)
    assert [each.token for each in found] == torch.cat(pairs).tolist()
