import json
import math

import msgspec
import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from common.messages import Job, Sampling
from engine.kernels import sampling as definition
from engine.kernels.choose import choose_kernels
from engine.kernels.draws import NONE, Draws, Record, Steer
from engine.sampling.sampler import choose, costliest_draw, score
from engine.sampling.steering import steer
from engine.scheduler.step import Draw, History

SETTINGS = [
    (1.0, 0, 1.0),
    (0.7, 5, 1.0),
    (1.5, 0, 0.9),
    (2.0, 12, 0.8),
    (0.5, 0, 0.3),
    (2.0, 700, 0.8),
    (1.0, 0, 0.0),
]
PENALTIES = {"repetition_penalty": 2, "frequency_penalty": 0.25, "presence_penalty": 0.5}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def sample(request):
    """With the kernels that a worker would have. Given one row, it makes every draw from that."""
    torch.manual_seed(0)
    kernels = choose_kernels("auto", torch.device(request.param), torch.float32, 1)

    def sample(logits, draws):
        rows = [draws] if logits.dim() == 1 else [[draw] for draw in draws]
        return choose(kernels, torch.atleast_2d(logits).to(request.param), rows).tokens.cpu().long()

    return sample


def record(temperature=1.0, top_k=0, top_p=1.0, seed=0, position=0, choice=0, steering=None):
    return Record(seed, position, choice, 0, NONE, NONE, top_k, temperature, top_p, 0.0, *steering or Steer())


def expected(logits, temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(temperature)(None, logits[None].double())
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return TopPLogitsWarper(top_p)(None, scores).softmax(1)[0].float()


def chi_squared(seen, wanted):
    assert not seen[wanted == 0].any()
    return ((seen - wanted) ** 2 / wanted)[wanted > 0].sum()


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_oracles_filters_match_transformers(setting):
    logits = torch.randn(6000, generator=torch.Generator().manual_seed(0)) * 2
    (tokens, weights), wanted = definition.kept(logits, record(*setting)), expected(logits, *setting)
    assert torch.equal(tokens, wanted.nonzero()[:, 0])
    torch.testing.assert_close(weights / weights.sum(), wanted[tokens])


@pytest.mark.parametrize("setting", SETTINGS[:4])
@pytest.mark.parametrize("varying", ["seed", "choice", "position"])
def test_samples_follow_the_distribution(sample, setting, varying):
    count, logits = 20_000, torch.randn(23)
    seeds, choices, positions = (
        range(count) if varying == each else [0] * count for each in ("seed", "choice", "position")
    )
    draws = [*map(Draw, (Sampling(*setting, seed) for seed in seeds), choices, positions)]
    seen = torch.bincount(sample(logits, draws), minlength=23)
    # Passed 9,999 times in 10,000 with 22 degrees of freedom.
    assert chi_squared(seen, expected(logits, *setting) * count) < 55


def test_the_tail_of_a_large_vocabulary_gets_its_share(sample):
    """One token has half of the weight, and each of the others next to none."""
    count, logits = 2000, torch.zeros(2**16 + 1).index_fill(0, torch.tensor(2**16), math.log(2**16))
    tokens = sample(logits, [Draw(Sampling(1.0, seed=5), 0, at) for at in range(count)])
    wanted = torch.tensor([1 / 16] * 8 + [1 / 2]) * count
    assert chi_squared(torch.bincount(tokens >> 13), wanted) < 32  # likewise, with 8


@pytest.mark.parametrize("neighbour", [{"seed": 1}, {"position": 1}, {"choice": 1}, {}])
def test_waits_are_exponential_and_say_nothing_of_a_neighbours(neighbour):
    """The last neighbour is the next token."""
    tokens = torch.arange(150_000)
    pair = definition.waits(record(), tokens), definition.waits(record(**neighbour), tokens + (not neighbour))
    first, second = ((16 * (-each).exp()).long().clamp(max=15) for each in pair)
    seen = torch.bincount(16 * first + second, minlength=256)
    assert chi_squared(seen, torch.full([256], len(tokens) / 256)) < 348  # likewise, with 255


def test_the_noise_is_splitmix64_and_changes_only_with_the_protocol():
    """Workers that drew other noise would give a stream another ending after a failover."""

    def number(start, index):
        x = (start + index * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    seed, tokens = 2**64 - 5, [0, 1, 151_935]
    start = number(number(seed, 1), 127 << 32 | 70_000)
    wanted = [-math.log1p(-((number(start, token + 1) >> 33) + 0.5) / 2**31) for token in tokens]
    waits = definition.waits(record(seed=seed, position=70_000, choice=127), torch.tensor(tokens))
    assert waits.tolist() == pytest.approx(wanted, rel=1e-5)


def test_steered_samples_follow_their_distribution(sample):
    sampling = Sampling(0.8, min_p=0.2, logit_bias={3: 1.0}, min_tokens=5, **PENALTIES)
    history = History(Job("", [0, 1], 9, sampling, frozenset([4])), [0, 1, 2, 2])
    logits = torch.tensor([1.0, -0.1, 3.0, -1.0, 9.0, -2.0])
    by_hand = torch.tensor([0.5, -0.2, 0.5, 0.0, -math.inf, -2.0])
    count, wanted = 2000, MinPLogitsWarper(0.2)(None, by_hand[None] / 0.8).softmax(1)[0]
    tokens = sample(logits, [Draw(sampling, 0, at, None, history) for at in range(count)])
    assert wanted[4:].tolist() == [0, 0]
    assert chi_squared(torch.bincount(tokens, minlength=6), wanted * count) < 21  # likewise, with 3


@pytest.mark.parametrize("repetition", [1, 2])
def test_penalties_are_the_same_token_by_token_and_after_a_failover(repetition):
    sampling = Sampling(
        logit_bias={3: 1.5, 8: -2.0, 30: 4.0}, **PENALTIES | {"repetition_penalty": repetition}
    )
    job, output = (
        Job("", [20, 3, 7, 20], 99, sampling),
        np.random.default_rng(0).integers(12, size=30).tolist(),
    )
    logits, running = torch.linspace(-3, 3, 33), History(job, [], 4)

    def steered(history):
        draws = Draws()
        return definition.steered(logits, record(steering=steer(draws, history, 33)), draws.tables)

    for token in output:
        running.tokens.append(token)
        wanted, seen = logits.clone(), [*job.prompt, *running.tokens]
        wanted[seen] = torch.where(logits > 0, logits / repetition, logits * repetition)[seen]
        counts = torch.bincount(torch.tensor(running.tokens), minlength=33)
        wanted -= 0.25 * counts + 0.5 * (counts > 0)
        wanted[[3, 8, 30]] += torch.tensor([1.5, -2.0, 4.0])
        torch.testing.assert_close(steered(running), wanted)
    assert torch.equal(steered(History(job, output, 4)), steered(running))


def test_a_least_length_that_would_forbid_every_token_forbids_none(sample):
    sampling = Sampling(min_tokens=5)
    history = History(Job("", [0], 9, sampling, frozenset(range(3))), [0])
    assert sample(torch.tensor([0.0, 1.0, 0.0]), [Draw(sampling, 0, 0, None, history)]).tolist() == [1]


def test_a_log_probability_of_minus_infinity_is_a_number_in_json():
    kernels = choose_kernels("auto", torch.device("cpu"), torch.float32, 1)
    [found] = choose(kernels, torch.tensor([[-math.inf, 1.0]]), [[Draw(Sampling(), 0, 0, 5)]]).scores()
    assert json.loads(msgspec.json.encode(found)) == [0, [[1, 0], [0, -9999]]]


def test_a_sample_ignores_rounding_errors(sample):
    logits = torch.randn(200, 20_000)
    draws = [Draw(Sampling(1.0, 0, 0.95 if seed % 2 else 1.0, seed), 0, 3) for seed in range(200)]
    tokens = sample(logits, draws).tolist()
    assert len(set(tokens)) > 150
    assert sample(logits + torch.randn_like(logits) * 1e-5, draws).tolist() == tokens


@pytest.mark.parametrize(
    "setting", [(0.0, 0, 1.0), (1e-30, 0, 1.0), (2e-5, 10**12, 1.0), (5.0, 1, 1.0), (5.0, 0, 1e-9)]
)
def test_every_limit_of_sampling_is_greedy(sample, setting):
    logits = torch.randn(8, 500) * 10
    assert torch.equal(sample(logits, [Draw(Sampling(*setting, 2**64 - 1), 0, 0)] * 8), logits.argmax(1))


@pytest.mark.gpu
def test_sampling_and_scoring_do_not_wait_for_the_gpu():
    kernels = choose_kernels("auto", torch.device("cuda"), torch.float32, 1)
    logits = torch.randn(3, 5000, device="cuda")
    rows = [[Draw(Sampling(), 0, 0)], [Draw(Sampling(1.0, 40, 0.9, min_p=0.1), 0, 0, 5)], [costliest_draw()]]
    torch.cuda.set_sync_debug_mode("error")
    try:
        drawn, scored = choose(kernels, logits, rows), score(kernels, logits, [1, 2, 3], 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert drawn.samples()[0].token == scored.scores()[0].top[0][0] == logits[0].argmax()
