"""EAGLE-3 heads against `speculators`, which trains them. `make test-speculators` installs it apart."""

import importlib
import sys
import types

import pytest
import torch
from transformers import AutoConfig

from engine.models.checkpoint.files import tensor_names
from tests.engine.models.heads import TOKENS, Drafting, assert_close, over_the_vocabulary
from tests.support.drafts import randomized, residuals_of, save_eagle3
from tests.support.models import edit_config, oracle, save_model

pytestmark = pytest.mark.speculators
FORMS = {
    "usual": ("llama", 200, {"norm_before_residual": True}),
    "whole-vocabulary": ("llama", 503, {"norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [1, 7]}),
    "eagle-3.1": ("qwen3", 200, {"fc_norm": True, "norm_output": True}),
}


@pytest.fixture(scope="module")
def speculators():
    # Its model takes one type's name from its data loader, which would need pandas and Arrow.
    sys.modules["speculators.train.data"] = types.SimpleNamespace(BatchType=dict)
    importlib.import_module("speculators.convert")
    return importlib.import_module("speculators")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=7, initializer_range=0.1)


@torch.no_grad()
def their_logits(speculators, folder, target):
    """As `Drafting.chained`. Its training pass drafts a chain from every position at once."""
    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    head = speculators.Eagle3DraftModel.from_pretrained(folder, config=config).float().eval()
    if "embed_tokens.weight" not in tensor_names(folder):  # under our transformers it does not notice so
        head._load_verifier_weights(overwrite_embed_tokens=True)
    tokens, passes = torch.tensor([TOKENS]), []
    residuals = residuals_of(oracle(target), tokens[:, :-1])
    states = torch.cat([residuals[tap] for tap in head.target_layer_ids], -1)
    head.lm_head.register_forward_hook(lambda *call: passes.append(call[-1][0]))
    head(states, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=3)
    last = len(TOKENS) - 4
    logits = torch.cat([passes[0][: last + 1], *(each[last, None] for each in passes[1:])])
    return over_the_vocabulary(logits, head, head.verifier_vocab_size)


@pytest.mark.parametrize("form", FORMS)
def test_a_head_that_it_saves_gives_its_logits(speculators, llama, tmp_path, form):
    kind, drafted, options = FORMS[form]
    sizes = {"vocab_size": 503, "hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 1}
    config = speculators.Eagle3SpeculatorConfig(
        transformer_layer_config=AutoConfig.for_model(
            kind, **sizes, num_attention_heads=4, num_key_value_heads=2, head_dim=16
        ),
        draft_vocab_size=drafted,
        speculators_config=speculators.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[speculators.proposals.GreedyTokenProposalConfig()],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig.from_pretrained(str(llama)),
        ),
        **options,
    )
    torch.manual_seed(0)
    head, kept = randomized(speculators.Eagle3DraftModel(config)), torch.randperm(503)[:drafted].sort().values
    head.load_vocab_mappings(torch.isin(torch.arange(503), kept), kept - torch.arange(drafted))
    head.save_pretrained(tmp_path)
    assert_close(Drafting(llama, tmp_path).chained(TOKENS), their_logits(speculators, tmp_path, llama))


def test_a_head_in_sglangs_layout_gives_the_logits_of_its_conversion(speculators, llama, tmp_path):
    head, converted = save_eagle3(tmp_path / "head", llama, taps=(2, 3, 4)), tmp_path / "converted"
    edit_config(head, rope_parameters=None, rope_theta=1e6)  # the older spelling, which the converter reads
    speculators.convert.eagle.Eagle3Converter().convert(head, converted, str(llama), validate=False)
    expected = their_logits(speculators, converted, llama)
    for folder in (head, converted):
        assert_close(Drafting(llama, folder).chained(TOKENS), expected)
