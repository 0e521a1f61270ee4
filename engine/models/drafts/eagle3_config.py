"""An EAGLE-3 head's config.json and tensors, in SGLang's layout and in that of `speculators`."""

from typing import Annotated, Any

import msgspec

from engine.models import unbuilt
from engine.models.checkpoint.tensors import EMBEDDING, HEAD, Shapes, layer_shapes
from engine.models.config import ModelConfig, parse_config
from engine.models.families import LAYER_TYPES, Count, Json

# SGLang and vLLM choose the layer by the architecture, whatever model_type says.
LAYERS = {
    "LlamaForCausalLMEagle3": "llama",
    "Eagle3LlamaForCausalLM": "llama",
    "LlamaForCausalLM": "llama",  # the authors' own heads
    "Eagle3Qwen3ForCausalLM": "qwen3",
}
MOST_TAPS = 64
UNBUILT: unbuilt.Unbuilt = {
    "num_hidden_layers": unbuilt.ONE,
    "use_aux_hidden_state": (True,),
    # These are ModelOpt's.
    "use_input_layernorm_in_first_layer": (True,),
    "use_last_layernorm": (True,),
    "use_mtp_layernorm": unbuilt.OFF,
    "parallel_draft_step": unbuilt.ONE,
}
# The reducing projection has a name like the others', so that it is quantized with them.
TENSOR_NAMES = (("model.", ""), ("tap_proj.", "fc."))
OLD_NAMES = {
    "midlayer.": "layers.0.",
    "aux_norm_low.": "fc_norm.0.",
    "aux_norm_mid.": "fc_norm.1.",
    "aux_norm_high.": "fc_norm.2.",
}

Taps = Annotated[list[int], msgspec.Meta(max_length=MOST_TAPS)]


class Eagle3Form(msgspec.Struct, frozen=True, kw_only=True):
    """What a head has beyond one decoder layer."""

    taps: tuple[int, ...]  # it reads the target's residual after each of these numbers of layers
    draft_vocab_size: Count
    target_hidden_size: Count
    bias: bool = False  # of the projection that reduces the taps
    norm_before_fc: bool = False  # one norm over all taps
    fc_norm: bool = False  # one for each
    norm_before_residual: bool = False
    norm_output: bool = False  # whether the next pass gets normed states


class _Tapping(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: Taps | None = None
    num_aux_hidden_states: int | None = None


class _Window(msgspec.Struct):
    layer_types: list[str] = []
    sliding_window: int = 0


def is_eagle3(raw: Json) -> bool:
    if kind := raw.get("speculators_model_type"):
        return bool(kind == "eagle3")
    return "draft_vocab_size" in raw or "eagle3" in str(raw.get("architectures")).lower()


def parse_eagle3(raw: Json, hf_quant_config: Json, target: ModelConfig) -> tuple[ModelConfig, Eagle3Form]:
    raw = _given(raw)
    nested = _given(raw.get("eagle_config", {}))
    layer = _layer(raw)
    unbuilt.refuse(raw | layer | nested, UNBUILT)
    window = _window(layer)
    ours = {"num_hidden_layers": 1, "bias": None, "layer_types": None, "sliding_window": None}
    config = msgspec.structs.replace(
        parse_config(layer | ours | {"use_sliding_window": False}, hf_quant_config),
        windows=(window,),
        tensor_names=TENSOR_NAMES,
        # Heads state the length that they were trained on, and every engine runs them past it.
        max_position_embeddings=target.max_position_embeddings,
    )
    implied = {
        "draft_vocab_size": config.vocab_size,
        "target_hidden_size": config.hidden_size,
        "fc_norm": raw.get("use_aux_norm", False),
    }
    form = msgspec.convert(implied | raw | nested | {"taps": _taps(raw, nested, target)}, Eagle3Form)
    if form.draft_vocab_size > config.vocab_size:
        raise ValueError("draft_vocab_size must not be more than vocab_size")
    return config, form


def eagle3_shapes(config: ModelConfig, form: Eagle3Form) -> Shapes:
    """With the embedding and the output head, either of which may be the target's."""
    hidden, tapped = config.hidden_size, len(form.taps) * form.target_hidden_size
    shapes = layer_shapes(config, 0)
    for kind in "qkv":  # they take a token's embedding beside a state
        name = f"model.layers.0.self_attn.{kind}_proj.weight"
        shapes[name] = (shapes[name][0], 2 * hidden)
    shapes |= {
        EMBEDDING: (config.vocab_size, hidden),
        HEAD: (form.draft_vocab_size, hidden),
        "model.tap_proj.weight": (hidden, tapped),
        "model.layers.0.hidden_norm.weight": (hidden,),
        "model.norm.weight": (hidden,),
    }
    if form.bias:
        shapes["model.tap_proj.bias"] = (hidden,)
    if form.norm_before_fc:
        shapes["model.input_norm.weight"] = (tapped,)
    if form.fc_norm:
        shapes |= {f"model.fc_norm.{tap}.weight": (form.target_hidden_size,) for tap in range(len(form.taps))}
    return shapes


def current_name(stored: str) -> str:
    stored = stored.removeprefix("model.")
    for old, new in OLD_NAMES.items():
        stored = stored.replace(old, new)
    return stored


def _layer(raw: Json) -> Json:
    """The config of a model that has the head's kind of layer."""
    if "speculators_model_type" in raw:
        layer = {"model_type": "qwen3"} | _given(raw.get("transformer_layer_config", {}))
        layer |= {name: raw[name] for name in ["quantization_config"] if name in raw}
        kind, known = layer["model_type"], sorted(set(LAYERS.values()))
        if kind not in known:
            raise ValueError(f"an EAGLE-3 layer of {kind!r} is not supported; these are: {', '.join(known)}")
        return layer | {"architectures": []}
    name, *_ = msgspec.convert(raw.get("architectures") or ["LlamaForCausalLM"], list[str])
    if name not in LAYERS:
        raise ValueError(f"the EAGLE-3 architecture {name} is not supported; these are: {', '.join(LAYERS)}")
    return raw | {"model_type": LAYERS[name], "architectures": []}


def _window(layer: Json) -> int:
    """Many configs keep their target's sliding_window. It counts only where layer_types asks for it."""
    found = msgspec.convert(layer, _Window)
    [kind, *_] = found.layer_types or LAYER_TYPES
    if kind not in LAYER_TYPES or found.sliding_window < 0:
        raise ValueError(f"layer_types must have one of {', '.join(LAYER_TYPES)}, with no negative window")
    return found.sliding_window * LAYER_TYPES.index(kind)


def _taps(raw: Json, nested: Json, target: ModelConfig) -> list[int]:
    outer, layers = msgspec.convert(raw, _Tapping), target.num_hidden_layers
    taps = outer.eagle_aux_hidden_state_layer_ids or [2, layers // 2, layers - 3]
    if outputs := msgspec.convert(nested, _Tapping).eagle_aux_hidden_state_layer_ids:
        # SGLang's layout names the layers whose outputs are read. For DeepSeek's family it does so only
        # if the list starts at 1, and otherwise counts as the others do.
        shift = 0 if target.latent and outputs[0] != 1 else 1
        taps = [each + shift for each in outputs]
    if outer.num_aux_hidden_states not in (None, len(taps)):
        raise ValueError("eagle_aux_hidden_state_layer_ids must list num_aux_hidden_states layers")
    return sorted(taps)  # as the engines that heads are trained with collect them


def _given(raw: object) -> Json:
    return {name: value for name, value in msgspec.convert(raw, dict[str, Any]).items() if value is not None}
