"""A draft model's passes in graphs must draft what plain torch drafts. Wrong drafts would only cost time."""

import dataclasses
from array import array

import pytest
import torch

from common.messages import Sampling
from engine.cache.layout import KVLayout
from engine.kernels.reference import TorchKernels
from engine.models.decoder import Decoder
from engine.parallel.group import Group
from engine.parallel.shard import Shard
from engine.runner.drafts import draft_runner
from engine.runner.graphs import Graphs
from engine.runner.networks import decoder_network, draft_network
from engine.runner.pools import allocate_pool
from engine.runner.runner import Runner
from engine.scheduler.step import UNDRAFTED, Drafting, Draw, Kind, Span
from tests.engine.models.heads import open_draft
from tests.engine.runner.test_graphs import DEVICES, counting_recorder, device, triton_on  # noqa: F401
from tests.support.drafts import add_nextn, save_eagle3
from tests.support.models import save_model

PROMPTS, DRAFTS = [[5, 6, 7], [8, 9]], [1, 3]
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


def saved(algorithm, folder):
    if algorithm == "nextn":
        shape = SMALL | {"num_key_value_heads": 2, "num_nextn_predict_layers": 1, "num_experts_per_tok": 1}
        return add_nextn(save_model(folder, "deepseek_v3", **shape)), None
    target = save_model(folder / "target", "llama", **SMALL)
    if algorithm == "eagle3":
        return target, save_eagle3(folder / "draft", target, "speculators")
    return target, save_model(folder / "draft", "llama", seed=1, **SMALL)


def runner_of(folders, kernels, device, record=None):  # noqa: F811
    loader, weights = open_draft(*folders, kernels="torch", group=Group(Shard(), torch.device(device)))
    model = Decoder(dataclasses.replace(loader, kernels=kernels))
    draft = weights.load(model)
    ours, drafts = (
        allocate_pool(KVLayout.of(each.config, 16, 4), 3, torch.float32, model.device).fill_(torch.nan)
        for each in (model, draft)
    )
    networks = decoder_network(model, ours, draft), draft_network(draft, drafts)
    graphs = [record and Graphs(each, 2, 16, 4, record, max(DRAFTS)) for each in networks]
    return Runner(model, ours, graphs[0], drafter=draft_runner(draft, model, drafts, graphs[1]))


def prefill_and_verify(runner, is_head):
    """Returns each stream's drafts, and its samples after each."""
    pages = [array("i", [1 + at]) for at in range(len(PROMPTS))]
    draws = [
        [Draw(Sampling(0.5, seed=at), 0, place) for place in range(2 + count)]
        for at, count in enumerate(DRAFTS)
    ]
    prompts = [
        Span(
            Kind.FIRST,
            tokens,
            0,
            pages[at],
            draws[at][:1],
            drafting=Drafting(0, len(tokens), tokens[is_head:]),
        )
        for at, tokens in enumerate(PROMPTS)
    ]
    streams = []
    for at, (result, count) in enumerate(zip(runner.run(prompts), DRAFTS, strict=True)):
        start, first = len(PROMPTS[at]), [result.samples[0].token]
        drafting = Drafting(start, start + count + is_head, [] if is_head else first, count, at)
        streams.append(
            Span(Kind.VERIFY, first + [UNDRAFTED] * count, start, pages[at], draws[at][1:], drafting=drafting)
        )
    return [(result.drafts, result.samples) for result in runner.run(streams)]


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("algorithm", ["standalone", "eagle3", "nextn"])
def test_graphs_draft_and_verify_as_plain_torch_does(tmp_path, algorithm, device):  # noqa: F811
    folders, (record, replays) = saved(algorithm, tmp_path), counting_recorder(device)
    plain, ours = (
        runner_of(folders, TorchKernels(), device),
        runner_of(folders, triton_on(device), device, record),
    )
    expected, found = (prefill_and_verify(each, algorithm != "standalone") for each in (plain, ours))
    assert found == expected
    assert [len(drafts) for drafts, _ in found] == DRAFTS
    assert len(replays) == 3 + max(DRAFTS)
    for pools in ((ours.pool, plain.pool), (ours.drafter.pool, plain.drafter.pool)):
        torch.testing.assert_close(*pools, atol=1e-3, rtol=0, equal_nan=True)


def test_an_unsure_standalone_model_stops_drafting_and_the_samples_stay_the_same(tmp_path):
    runner = runner_of(saved("standalone", tmp_path), TorchKernels(), "cpu")
    pages, draw = array("i", [1]), Draw(Sampling(), 0, 0)
    runner.run([Span(Kind.CHUNK, [5, 6], 0, pages, drafting=Drafting(0, 2, [5, 6]))])
    span = Span(Kind.VERIFY, [7, *[UNDRAFTED] * 4], 2, pages, [draw] * 5, drafting=Drafting(2, 6, [7], 4))
    [whole] = runner.run([span])
    runner.drafter.least_confidence = 0.9
    [short] = runner.run([span])
    assert (len(whole.drafts), short.drafts, short.samples) == (4, whole.drafts[:1], whole.samples[:2])
