"""What sets each family apart. Each is a function from config.json to fields of `ModelConfig`.

A setting that a file leaves out takes transformers' default for that family.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from engine.models import unbuilt

Json = dict[str, Any]
REQUIRED = object()


def llama(raw: Json) -> Json:
    return _llama_biases(raw) | {"windows": _no_windows(raw)}


def mistral(raw: Json) -> Json:
    return _llama_biases(raw) | {"windows": _windows(raw, _count(raw, "sliding_window", 4096))}


def mixtral(raw: Json) -> Json:
    experts = {
        "num_experts": _count(raw, "num_local_experts", 8),
        "num_experts_per_tok": raw.get("num_experts_per_tok", 2),
        "moe_intermediate_size": raw["intermediate_size"],
        "norm_topk_prob": True,
        "layers": list(_layers(raw)),
        "module": "block_sparse_moe",
        "projections": ("w1", "w3", "w2"),
    }
    return {
        "experts": experts,
        "windows": _windows(raw, _count(raw, "sliding_window", 0)),
        "rms_norm_eps": raw.get("rms_norm_eps", 1e-5),
        "rope_theta": raw.get("rope_theta", 1e6),
    }


def qwen2(raw: Json) -> Json:
    windows = _qwen_windows(raw, _count(raw, "max_window_layers", 28))
    return {"qkv_bias": True, "qk_norm": raw.get("qk_norm", False), "windows": windows}


def qwen3(raw: Json) -> Json:
    return qwen2(raw) | _biases(raw) | {"qk_norm": True, "head_dim": raw.get("head_dim", 128)}


def qwen3_moe(raw: Json) -> Json:
    dense, step = _typed(raw, "mlp_only_layers", list[int], []), _count(raw, "decoder_sparse_step", 1) or 1
    experts = {
        # The hub's files have the first name, and transformers saves the second.
        "num_experts": raw.get("num_experts", raw.get("num_local_experts", 128)),
        "num_experts_per_tok": raw.get("num_experts_per_tok", 8),
        "moe_intermediate_size": raw.get("moe_intermediate_size", 768),
        "norm_topk_prob": raw.get("norm_topk_prob", False),
        "layers": [index for index in _layers(raw) if index not in dense and (index + 1) % step == 0],
    }
    return _biases(raw) | {"qk_norm": True, "windows": _qwen_windows(raw, 0), "experts": experts}


def deepseek_v2(raw: Json) -> Json:
    # With norm_topk_prob, DeepSeek's own code and transformers disagree.
    require(raw, scoring_func="softmax", norm_topk_prob=False)
    methods = ("greedy", "group_limited_greedy")
    if (method := raw.get("topk_method", "greedy")) not in methods:
        raise ValueError(f"topk_method {method!r} is not supported; these are: {', '.join(methods)}")
    groups = {} if method == "greedy" else {name: _count(raw, name) for name in ("n_group", "topk_group")}
    defaults = {"first_k_dense_replace": 0, "n_shared_experts": 2, "routed_scaling_factor": 1.0}
    return _deepseek(defaults | raw, groups) | {"mlp_bias": raw.get("mlp_bias", False)}


def deepseek_v3(raw: Json) -> Json:
    require(raw, scoring_func="sigmoid", topk_method="noaux_tc")
    routing = {
        "sigmoid": True,
        "n_group": raw.get("n_group", 8),
        "topk_group": raw.get("topk_group", 4),
        "norm_topk_prob": raw.get("norm_topk_prob", True),
    }
    defaults = {"first_k_dense_replace": 3, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
    predictors = raw.get("num_nextn_predict_layers", raw.get("num_mtp_layers", 1))
    return _deepseek(defaults | raw, routing) | {"num_nextn_predict_layers": predictors}


class Family(NamedTuple):
    model_types: tuple[str, ...]
    parts: Callable[[Json], Json]
    context: int  # the default of max_position_embeddings


FAMILIES = {
    "LlamaForCausalLM": Family(("llama",), llama, 2048),
    "MistralForCausalLM": Family(("mistral", "ministral"), mistral, 131072),
    "MixtralForCausalLM": Family(("mixtral",), mixtral, 131072),
    "Qwen2ForCausalLM": Family(("qwen2",), qwen2, 32768),
    "Qwen3ForCausalLM": Family(("qwen3",), qwen3, 32768),
    "Qwen3MoeForCausalLM": Family(("qwen3_moe",), qwen3_moe, 32768),
    "DeepseekV2ForCausalLM": Family(("deepseek_v2",), deepseek_v2, 2048),
    "DeepseekV3ForCausalLM": Family(("deepseek_v3", "kimi_k2"), deepseek_v3, 4096),
}


def families_of(raw: Json) -> list[Family]:
    """vLLM and SGLang go by architectures and transformers by model_type, so a file may name two."""
    named, model_type = _typed(raw, "architectures", list[str], []), raw.get("model_type")
    by_name = [family for name, family in FAMILIES.items() if name in named]
    by_type = [family for family in FAMILIES.values() if model_type in family.model_types]
    if not (by_name if named else by_type):
        found = ", ".join(named) or model_type or "(none given)"
        raise ValueError(f"architecture {found} is not supported; these are: {', '.join(FAMILIES)}")
    if model_type and not by_type:
        known = ", ".join(name for family in FAMILIES.values() for name in family.model_types)
        raise ValueError(f"model_type {model_type!r} is not supported; these are: {known}")
    return list(dict.fromkeys(by_name + by_type))


def require(raw: Json, **implemented: object) -> None:
    """For a family's settings that change the arithmetic, and of which only one value is implemented."""
    unbuilt.refuse(raw, {name: (value,) for name, value in implemented.items()})


def _deepseek(raw: Json, routing: Json) -> Json:
    require(raw, moe_layer_freq=1)
    sizes = ("num_experts_per_tok", "moe_intermediate_size", "n_shared_experts")
    experts = {name: _count(raw, name) for name in sizes} | {
        "num_experts": _count(raw, "n_routed_experts"),
        "routed_scaling_factor": raw["routed_scaling_factor"],
        "layers": list(_layers(raw)[_count(raw, "first_k_dense_replace") :]),
    }
    return _biases(raw) | {
        "experts": experts | routing,
        "latent": raw,
        "windows": _no_windows(raw),
        "num_key_value_heads": 1,
        "head_dim": _count(raw, "qk_rope_head_dim", 64),
    }


def _biases(raw: Json) -> Json:
    return dict.fromkeys(("qkv_bias", "output_bias"), _typed(raw, "attention_bias", bool, False))


def _llama_biases(raw: Json) -> Json:
    """`bias` and `qkv_bias` are vLLM's, for models that were converted to Llama's layout."""
    both = _typed(raw, "attention_bias", bool, False) or _typed(raw, "bias", bool, False)
    return {
        "qkv_bias": raw.get("qkv_bias", both),
        "output_bias": both,
        "mlp_bias": raw.get("mlp_bias", False),
    }


def _no_windows(raw: Json) -> list[int]:
    require(raw, sliding_window=0)
    return _windows(raw, 0)


def _qwen_windows(raw: Json, first: int) -> list[int]:
    used = _typed(raw, "use_sliding_window", bool, False)
    return _windows(raw, _count(raw, "sliding_window", 4096) if used else 0, first)


def _windows(raw: Json, window: int, first: int = 0) -> list[int]:
    """The layers from `first` on have the window, unless layer_types says which."""
    kinds = ("full_attention", "sliding_attention")
    types = _typed(raw, "layer_types", list[str], [kinds[index >= first] for index in _layers(raw)])
    if len(types) != len(_layers(raw)) or not set(types) <= set(kinds):
        raise ValueError(f"layer_types must have one of these for each layer: {', '.join(kinds)}")
    return [window * kinds.index(kind) for kind in types]


def _layers(raw: Json) -> range:
    return range(raw["num_hidden_layers"])


def _count(raw: Json, name: str, default: object = REQUIRED) -> int:
    if (value := int(_typed(raw, name, int, default))) < 0:
        raise ValueError(f"{name} must not be negative")
    return value


def _typed(raw: Json, name: str, kind: Any, default: object) -> Any:
    if (value := raw.get(name, default)) is REQUIRED:
        raise ValueError(f"{name} is missing")
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name}: {error}") from None
