"""A family is one module, and needs no change to any other."""

import shutil

import pytest
import torch

from common.errors import UserError
from engine.models import families
from tests.support.models import edit_config, edited_tensors, in_chunks, make_runner, oracle_logits

TOKENS = list(range(40))
MODULE = """
from engine.models.families import Family

class CooledForCausalLM(Family):
    model_types = ["cooled"]
    logits_scaling: float = 1.0

    def parts(self):
        return {"logit_scale": 1 / self.logits_scaling, "tensor_names": [("mlp.down_proj", "ffn.out")]}
"""


@pytest.fixture
def cooled(tiny, tmp_path, monkeypatch):
    """The tiny Llama's files, under the name of a family that exists only here."""
    (tmp_path / "cooled.py").write_text(MODULE)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_config(folder, architectures=["CooledForCausalLM"], model_type="cooled", logits_scaling=4.0)
    return folder


def test_a_new_module_may_rename_tensors_and_obey_a_setting_that_others_refuse(tiny, cooled):
    with edited_tensors(cooled) as tensors:
        for name in list(tensors):
            tensors[name.replace("mlp.down_proj", "ffn.out")] = tensors.pop(name)
    ours = in_chunks(make_runner(cooled, "auto"), TOKENS, [40])
    torch.testing.assert_close(ours, oracle_logits(tiny, TOKENS, 1) / 4, atol=3e-4, rtol=0)

    edit_config(cooled, architectures=["LlamaForCausalLM"], model_type="llama")
    with pytest.raises(UserError, match=r"logits_scaling = 4\.0 is not supported"):
        make_runner(cooled, "auto")


def test_a_missing_tensor_is_named_as_the_family_stores_it(cooled):
    with pytest.raises(UserError, match=r"lacks 2 .* such as model\.layers\.0\.ffn\.out\.weight"):
        make_runner(cooled, "auto")
