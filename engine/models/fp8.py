"""FP8 checkpoints: which kinds of quantization_config describe one, and how their scales are laid out."""

from typing import Annotated, Any

import msgspec

from engine.models import unbuilt

METHODS = ["fp8", "fbgemm_fp8", "compressed-tensors", "modelopt"]
MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
SCALE_SUFFIXES = ("_scale", "_scale_inv")  # after a weight's name; both multiply it

Side = Annotated[int, msgspec.Meta(gt=0)]
Block = tuple[Side, Side]


class Fp8(msgspec.Struct, frozen=True):
    """Each weight says for itself whether it is in 8 bits, and its scales' shape what they cover."""

    block: Block | None = None
    activations: bool = False  # whether it was made to be run with activations in FP8 too


class _Scheme(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    block_structure: Block | None = None


class _Targets(msgspec.Struct):
    weights: _Scheme | None = None
    input_activations: _Scheme | None = None


class _Sparsity(msgspec.Struct):
    format: str = "dense"


class _Quantization(msgspec.Struct):
    quant_method: str = "(none given)"
    quant_algo: str | None = None
    fmt: str | None = None
    activation_scheme: str | None = None
    weight_block_size: Block | None = None
    config_groups: dict[str, _Targets] | None = None
    sparsity_config: _Sparsity | None = None


def parse_quantization(config: dict[str, Any], hf_quant_config: dict[str, Any] | None) -> Fp8 | None:
    """Each place that can describe a quantization is checked. None if the weights are not quantized."""
    places = {name: config.get(name) for name in ("quantization_config", "compression_config")}
    places["hf_quant_config.json"] = hf_quant_config
    found = []
    for place, raw in places.items():
        try:
            found += [_parse(msgspec.convert(raw, dict[str, Any]))] if raw else []
        except (msgspec.ValidationError, ValueError) as error:
            raise ValueError(f"{place}: {error}") from None
    return next(filter(None, found), None)


def _parse(raw: dict[str, Any]) -> Fp8 | None:
    # Older versions of ModelOpt nest their settings, and name no method.
    raw = raw | msgspec.convert(raw.get("quantization") or {}, dict[str, Any])
    found = msgspec.convert({"quant_method": "modelopt"} | raw if "quant_algo" in raw else raw, _Quantization)
    schemes = [each.weights for each in (found.config_groups or {}).values() if each.weights]
    blocks = {found.weight_block_size, *(scheme.block_structure for scheme in schemes)} - {None}
    if problem := _problem(found, schemes) or (len(blocks) > 1 and "with several sizes of block"):
        raise ValueError(
            f"quantization {problem} is not supported; these are: {', '.join(METHODS)}, "
            "with FP8 (e4m3) weights scaled by tensor, channel or block"
        )
    unbuilt.refuse(raw, unbuilt.QUANTIZATION)
    if found.quant_method in ("compressed-tensors", "modelopt") and not (schemes or found.quant_algo):
        return None  # it has only scales for the cache
    return Fp8(next(iter(blocks), None), _declares_activations(found))


def _declares_activations(found: _Quantization) -> bool:
    if inputs := [each.input_activations for each in (found.config_groups or {}).values() if each.weights]:
        return all(each is not None and (each.type, each.num_bits) == ("float", 8) for each in inputs)
    # FBGEMM's method and ModelOpt's algorithms have no form for weights alone.
    implied = found.quant_method == "fbgemm_fp8" or found.quant_algo is not None
    return implied or found.activation_scheme in ("dynamic", "static")


def _problem(found: _Quantization, schemes: list[_Scheme]) -> str | None:
    if found.quant_algo and found.quant_algo.upper() not in MODELOPT_ALGORITHMS:
        return f"{found.quant_method} {found.quant_algo}"
    if found.quant_method not in METHODS or found.fmt not in (None, "e4m3"):
        return f"{found.quant_method} {found.fmt or ''}".strip()
    if found.sparsity_config and found.sparsity_config.format != "dense":
        return f"with a sparsity_config of {found.sparsity_config.format}"
    for each in schemes:
        if (each.type, each.num_bits, each.symmetric) != ("float", 8, True) or each.strategy == "group":
            return f"{found.quant_method} {each.type}{each.num_bits} by {each.strategy}"
    return None


def covered(weight: tuple[int, ...], scales: tuple[int, ...], fp8: Fp8) -> tuple[int, int] | None:
    """The rows and the columns that each scale covers, with 0 for all columns. None if they do not fit."""
    rows, columns = weight
    if scales in ((), (1,), (1, 1)):
        return rows, 0
    if scales in ((rows,), (rows, 1)):
        return 1, 0
    if fp8.block and scales == (-(-rows // fp8.block[0]), -(-columns // fp8.block[1])):
        return fp8.block
    return None
