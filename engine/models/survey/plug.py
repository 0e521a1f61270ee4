"""Builds transformers' module for a config, and puts a function of ours in the place of its attention."""

import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engine.models.families import Json

NAME = "kvbaton"
SINKS = "s_aux"  # their keyword in a call of attention
MOST_PARTS = 4096  # layers or experts. transformers makes an object for each
# None of these shapes the logits, and by some a file could have transformers fetch code.
IGNORED = re.compile(
    r"auto_map|_?(attn|experts)_implementation.*|(fusion|distributed)_config|_?name_or_path|return_dict"
    r"|output_(attentions|hidden_states|router_logits)|transformers_version|(torch_)?dtype|num_labels"
)

OWN_MASK = "it has an attention mask or bias of its own, such as ALiBi"

Attend = Callable[..., Tensor]  # takes what transformers gives to an attention function

_attend: ContextVar[Attend] = ContextVar("attend")


class Unserved(ValueError):
    """Says why a module cannot be served, as a clause about "it"."""


class Mask(NamedTuple):
    """Stands where a module expects its mask. It is no tensor, so a module that uses it for more fails."""

    sees: Callable[..., Tensor]  # from batch, head, query and key indices
    window: int


def _attention(*arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return _attend.get()(*arguments, **options), None


def _mask(mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Mask:
    if use_vmap:  # transformers sets it for the patterns that a model adds
        raise Unserved(OWN_MASK)
    return Mask(mask_function, local_size or 0)


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, _mask)
os.environ["USE_HUB_KERNELS"] = "NO"  # or some modules download kernels, if the `kernels` package is there


def arithmetic_of(raw: Json) -> Json:
    """config.json without the settings that we make ourselves."""
    kept = {name: value for name, value in raw.items() if not IGNORED.fullmatch(name)}
    for name, value in kept.items():
        if re.search("layers?$|experts$", name) and isinstance(value, int) and value > MOST_PARTS:
            raise Unserved(f"{name} is {value}, and the limit is {MOST_PARTS}")
    return {name: arithmetic_of(value) if isinstance(value, dict) else value for name, value in kept.items()}


def class_and_config(raw: Json) -> tuple[Any, Any]:
    """Only a class that ships with transformers is ever taken."""
    kind, named = raw.get("model_type"), raw.get("architectures")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise Unserved(
            f"transformers {transformers.__version__} has no model_type {kind!r:.80}, "
            "and a model's own code never runs"
        )
    config_class = transformers.CONFIG_MAPPING[kind]
    if config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Unserved(f"transformers has no causal language model for model_type {kind!r}")
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    if named and model_class.__name__ not in named:
        raise Unserved(f"the language model for model_type {kind!r} is {model_class.__name__}")
    return model_class, config_class.from_dict(copy.deepcopy(arithmetic_of(raw)))


def plug_in(module: nn.Module) -> None:
    """From now on the module runs only inside `attending`."""
    for part in module.modules():
        if isinstance(config := getattr(part, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = NAME


@contextlib.contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """Not every module hands keywords down to its attention, so the function cannot go that way."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def inputs(tokens: Tensor, positions: Tensor) -> Json:
    # With no padding mask, transformers would wait for the device to see if there is padding.
    mask = torch.ones_like(tokens)
    return {"input_ids": tokens, "position_ids": positions, "attention_mask": mask, "use_cache": False}


def matrix_of(part: nn.Module) -> Tensor | None:
    """As [outputs][inputs], if the part is a plain product that our kernels can take over."""
    weight = part.weight if type(part) is nn.Linear else part.weight.T if type(part) is Conv1D else None
    return None if weight is None or weight.shape[1] % 2 else weight


@contextlib.contextmanager
def refusing(doing: str) -> Iterator[None]:
    """transformers may raise anything, and what it would log becomes a refusal of ours."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (Unserved, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if isinstance(error, AttributeError | TypeError) and repr(Mask.__name__) in str(error):
            raise Unserved(OWN_MASK) from None
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise Unserved(f"{doing} failed with {type(error).__name__}: {cause}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
