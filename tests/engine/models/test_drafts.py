"""Which drafter the flags and files choose, and how one that does not fit is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from common.errors import UserError
from engine.models.checkpoint import weights
from tests.engine.models.heads import TOKENS, Drafting, assert_close, choose, open_draft
from tests.support.drafts import add_nextn, save_eagle3
from tests.support.models import edit_config, edited_tensors, save_llama, save_model

WORDS = [f"word{at}" for at in range(490)]
TAPS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return with_words(save_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=8), WORDS)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return add_nextn(save_model(tmp_path_factory.mktemp("deepseek"), "deepseek_v3"))


@pytest.fixture
def head(llama, tmp_path):
    return save_eagle3(tmp_path / "head", llama)


def with_words(folder, words, added=()):
    tokenizer = Tokenizer(WordLevel({word: at for at, word in enumerate(words)}, words[0]))
    tokenizer.add_special_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def export_nextn(deepseek, folder):
    """As SGLang takes the layer out of a checkpoint."""
    shutil.copytree(deepseek, folder)
    edit_config(folder, architectures=["DeepseekV3ForCausalLMNextN"], num_hidden_layers=1)
    with edited_tensors(folder) as tensors:
        layer = {name: each for name, each in tensors.items() if name.startswith("model.layers.2.")}
        tensors.clear()
        tensors |= {name.replace("layers.2.", "layers.0."): each for name, each in layer.items()}
    name = (folder / "model.safetensors").rename(folder / "nextn_layer_parameters.safetensors").name
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(tensors, name)})
    )
    return folder


def test_auto_takes_a_given_draft_then_the_checkpoints_layer_then_ngram(llama, deepseek, head, tmp_path):
    assert choose(llama, head).algorithm == "eagle3"
    assert choose(deepseek, llama).algorithm == "standalone"
    assert choose(deepseek).algorithm == "nextn"
    assert choose(deepseek, load_format="dummy").algorithm == choose(llama).algorithm == "ngram"
    stripped = save_model(tmp_path / "stripped", "deepseek_v3")
    assert choose(stripped).algorithm == "ngram"
    with pytest.raises(UserError, match="does not store the multi-token prediction layer"):
        choose(stripped, speculative_algorithm="nextn")


@pytest.mark.parametrize(
    ("algorithm", "given", "message"),
    [
        ("ngram", True, "uses no draft model"),
        ("standalone", True, "describes an EAGLE-3 head"),
        ("eagle3", False, "needs an EAGLE-3 head"),
        ("nextn", False, "has no multi-token prediction layer"),
    ],
)
def test_an_algorithm_that_its_files_contradict_is_refused(llama, head, algorithm, given, message):
    with pytest.raises(UserError, match=message):
        choose(llama, head if given else None, speculative_algorithm=algorithm)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"target_hidden_size": 64, "vocab_size": 600},
            "hidden size of 64, and the model's is 96; .* vocabulary of 600, and the model's is 503",
        ),
        ({"eagle_config": {TAPS: [1, 17, 33]}}, "after 2, 18, 34 layers, and the model has 8"),
        ({"eagle_config": {TAPS: [1, 3]}}, r"fc.weight .* \(96, 288\), but config.json implies \(96, 192\)"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state = False"),
        ({"eagle_config": [1]}, "Expected `object`"),
        ({"num_hidden_layers": 2}, "num_hidden_layers = 2"),
        ({"draft_vocab_size": 504}, "must not be more than vocab_size"),
        ({"draft_vocab_size": 200}, r"lm_head.weight .* implies \(200, 96\)"),
        ({"fc_norm": True}, "lacks 3 .* fc_norm.0.weight"),
        ({"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, "Eagle3DeepseekV2ForCausalLM is not supported"),
        ({"speculators_model_type": "dflash"}, "a head of the kind 'dflash'"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_what_differs(llama, head, changes, message):
    edit_config(head, **changes)
    with pytest.raises(UserError, match=message):
        open_draft(llama, head)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("d2t"), "needs a tensor d2t"),
        (lambda tensors: tensors["d2t"].add_(100), "needs a tensor d2t"),
        (lambda tensors: tensors["d2t"].copy_(-torch.arange(201)), "needs a tensor d2t"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks 1 .* lm_head.weight"),
        (lambda tensors: tensors.update(mask_hidden=torch.ones(3)), "has mask_hidden"),
    ],
)
def test_a_head_with_wrong_tensors_is_refused(llama, head, damage, message):
    with edited_tensors(head) as tensors:
        damage(tensors)
    with pytest.raises(UserError, match=message):
        open_draft(llama, head)


def test_a_head_that_the_ranks_cannot_divide_is_refused(llama, head):
    with pytest.raises(UserError, match="6 ranks cannot divide the draft model's 4 query heads"):
        choose(llama, head, tp=6)


def test_an_older_eagle_head_is_not_taken_for_a_model(llama, tmp_path):
    with edited_tensors(save_llama(tmp_path, num_hidden_layers=1)) as tensors:
        tensors["fc.weight"] = torch.ones(96, 192)
    with pytest.raises(UserError, match="EAGLE-1 or EAGLE-2"):
        choose(llama, tmp_path)


def test_a_standalone_model_needs_the_same_tokens_but_not_the_same_padding(llama, tmp_path):
    draft = save_llama(tmp_path, vocab_size=512)
    with pytest.raises(UserError, match="vocabulary is 512 and the model's is 503, and there is no"):
        choose(llama, draft)
    assert choose(llama, with_words(draft, WORDS, ["<think>"])).algorithm == "standalone"
    with pytest.raises(UserError, match="its token 7 is 'other', and the model's is 'word7'"):
        choose(llama, with_words(draft, [*WORDS[:7], "other", *WORDS[8:]]))
    edit_config(with_words(draft, WORDS), vocab_size=400)
    with pytest.raises(UserError, match="vocabulary is 400, and the tokenizer has 490"):
        choose(llama, draft)


def test_an_exported_nextn_layer_is_the_checkpoints_own(deepseek, tmp_path):
    exported = export_nextn(deepseek, tmp_path / "layer")
    assert_close(Drafting(deepseek, exported).chained(TOKENS), Drafting(deepseek).chained(TOKENS))
    with pytest.raises(UserError, match="hidden size of 96, and the model's is 48"):
        choose(save_model(tmp_path / "other", "deepseek_v3", hidden_size=48), exported)


@pytest.mark.parametrize("layout", ["sglang", "speculators"])
def test_a_config_that_windows_saved_gives_the_same_head(llama, tmp_path, layout):
    expected = choose(llama, save_eagle3(tmp_path, llama, layout))
    text = json.dumps(json.loads((tmp_path / "config.json").read_text()), indent=2)
    (tmp_path / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert choose(llama, tmp_path) == expected


def test_a_heads_copy_of_the_embedding_takes_no_memory(llama, head):
    _, bare = open_draft(llama, head)
    with edited_tensors(head) as ours:
        ours["embed_tokens.weight"] = load_file(llama / "model.safetensors")["model.embed_tokens.weight"]
    assert open_draft(llama, head)[1].weight_bytes() == bare.weight_bytes()
    with edited_tensors(head) as ours:
        ours["embed_tokens.weight"][-1, -1] += 1
    assert open_draft(llama, head)[1].weight_bytes() == bare.weight_bytes() + 503 * 96 * 4


def test_the_digest_follows_all_that_shapes_a_heads_kv(llama, head, tmp_path):
    def digest(target=llama, draft=head, **flags):
        return open_draft(target, draft, **flags)[1].digest()

    assert digest() == digest(draft=shutil.copytree(head, tmp_path / "copy"))
    edit_config(tmp_path / "copy", norm_before_residual=True)
    others = [
        digest(draft=tmp_path / "copy"),
        digest(draft=save_eagle3(tmp_path / "retrained", llama, seed=1)),
        digest(target=save_llama(tmp_path / "target", seed=1, num_hidden_layers=8)),
        digest(speculative_draft_model_quantization="int8"),
        digest(quantization="int8"),
        digest(kv_cache_dtype="fp8"),
    ]
    assert len({digest(), *others}) == 1 + len(others)


def test_no_file_is_hashed_twice(llama, deepseek, head, monkeypatch):
    hashed, real = [], weights._block_digest
    monkeypatch.setattr(weights, "_block_digest", lambda block: hashed.append(block[0].parent) or real(block))
    for target, draft in (open_draft(llama, head), open_draft(deepseek)):
        target.weights.digest()
        draft.digest()
    assert hashed == [llama, head, deepseek]
