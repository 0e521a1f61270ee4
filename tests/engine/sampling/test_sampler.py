import json
import math

import msgspec
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from common.messages import Job, Sampling
from engine.sampling.sampler import choose, probabilities, sample
from engine.scheduler.step import Draw, History

SETTINGS = [
    (1.0, 0, 1.0),
    (0.7, 5, 1.0),
    (1.5, 0, 0.9),
    (0.5, 0, 0.3),
    (2.0, 700, 0.8),
    (1.0, 10**6, 1.0),
    (1.0, 0, 0.0),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def expected(logits, temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(temperature)(None, logits[None].double())
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return TopPLogitsWarper(top_p)(None, scores).softmax(1)[0].float()


def test_filters_match_transformers_in_one_mixed_batch(device):
    logits = torch.randn(len(SETTINGS), 6000, device=device) * 2
    ours = probabilities(logits, [Draw(Sampling(*setting), 0, 0) for setting in SETTINGS])
    for row, setting in enumerate(SETTINGS):
        wanted = expected(logits[row], *setting)
        assert torch.equal(ours[row] > 0, wanted > 0), setting
        torch.testing.assert_close(ours[row] / ours[row].sum(), wanted)


@pytest.mark.parametrize("setting", SETTINGS[:3])
@pytest.mark.parametrize("varying", ["seed", "choice", "position"])
def test_samples_follow_the_distribution(device, setting, varying):
    count, logits = 8000, torch.randn(23).to(device)
    draws = [
        Draw(
            Sampling(*setting, n * (varying == "seed")),
            n * (varying == "choice"),
            n * (varying == "position"),
        )
        for n in range(count)
    ]
    seen = torch.bincount(sample(logits.expand(count, -1), draws).cpu(), minlength=23)
    wanted = expected(logits, *setting).cpu() * count
    assert not seen[wanted == 0].any()
    chi_squared = ((seen - wanted) ** 2 / wanted)[wanted > 0].sum()
    assert chi_squared < 55  # passed 9,999 times in 10,000 with 22 degrees of freedom


def test_steered_samples_follow_their_distribution(device):
    penalties = {"repetition_penalty": 2, "frequency_penalty": 0.25, "presence_penalty": 0.5}
    sampling = Sampling(0.8, min_p=0.2, logit_bias={3: 1.0}, min_tokens=5, **penalties)
    history = History(Job("", [0, 1], 9, sampling, frozenset([4])), [0, 1, 2, 2])
    logits = torch.tensor([1.0, -0.1, 3.0, -1.0, 9.0, -2.0], device=device)
    by_hand = torch.tensor([0.5, -0.2, 0.5, 0.0, -math.inf, -2.0])
    count, wanted = 2000, MinPLogitsWarper(0.2)(None, by_hand[None] / 0.8).softmax(1)[0]
    chosen = choose(logits.repeat(count, 1), [Draw(sampling, 0, at, None, history) for at in range(count)])
    seen = torch.bincount(chosen.tokens.cpu(), minlength=6)
    assert seen[4:].tolist() == wanted[4:].tolist() == [0, 0]
    assert ((seen - wanted * count) ** 2 / (wanted * count))[:4].sum() < 21  # likewise, with 3


def test_a_log_probability_of_minus_infinity_is_a_number_in_json(device):
    chosen = choose(torch.tensor([[-math.inf, 1.0]], device=device), [Draw(Sampling(), 0, 0, 2)])
    assert json.loads(msgspec.json.encode(chosen.scores[0])) == [0, [[1, 0], [0, -9999]]]


def test_a_sample_ignores_its_neighbours_and_rounding_errors(device):
    logits = torch.randn(200, 20_000, device=device)
    draws = [Draw(Sampling(1.0, 0, 0.95 if seed % 2 else 1.0, seed), 0, 3) for seed in range(200)]
    together = sample(logits, draws).tolist()
    assert len(set(together)) > 150
    assert [sample(logits[row : row + 1], [draws[row]]).item() for row in range(20)] == together[:20]
    assert sample(logits + torch.randn_like(logits) * 1e-5, draws).tolist() == together


@pytest.mark.parametrize(
    "setting", [(0.0, 0, 1.0), (1e-30, 0, 1.0), (2e-5, 0, 1.0), (5.0, 1, 1.0), (5.0, 0, 1e-9)]
)
def test_every_limit_of_sampling_is_greedy(device, setting):
    logits = torch.randn(8, 500, device=device) * 10
    assert torch.equal(sample(logits, [Draw(Sampling(*setting, 2**64 - 1), 0, 0)] * 8), logits.argmax(1))


def test_broken_logits_still_give_a_token_of_the_vocabulary(device):
    logits = torch.full((3, 10), float("nan"), device=device)
    draws = [Draw(Sampling(*setting), 0, 0) for setting in [(0.0, 0, 1.0), (1.0, 0, 1.0), (1.0, 3, 0.5)]]
    assert all(0 <= token < 10 for token in sample(logits, draws))


@pytest.mark.gpu
def test_sampling_does_not_wait_for_the_gpu():
    logits, steered = torch.randn(3, 5000, device="cuda"), Sampling(1.0, frequency_penalty=1, min_tokens=5)
    history = History(Job("", [0, 1], 9, steered, frozenset([4])), [0, 1, 2])
    draws = [
        Draw(Sampling(), 0, 0),
        Draw(Sampling(1.0, 40, 0.9, min_p=0.1), 0, 0),
        Draw(steered, 0, 1, None, history),
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens = choose(logits, draws).tokens
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens[0] == logits[0].argmax()
