"""One module for each line of models. `known_families` finds their classes, which are listed nowhere."""

import importlib
import pkgutil
from collections.abc import Collection
from typing import Annotated, Any, ClassVar

import msgspec

from engine.models.unbuilt import Unbuilt

Json = dict[str, Any]
Count = Annotated[int, msgspec.Meta(gt=0)]
Natural = Annotated[int, msgspec.Meta(ge=0)]
Even = Annotated[int, msgspec.Meta(gt=0, multiple_of=2)]  # kernels read bfloat16 in pairs
LAYER_TYPES = ("full_attention", "sliding_attention")


class Dimensions(msgspec.Struct, kw_only=True):
    vocab_size: Count
    hidden_size: Even
    intermediate_size: Even
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=4096)]
    num_attention_heads: Count
    max_position_embeddings: Count


class Family(Dimensions, kw_only=True):
    """A subclass is named for its architecture. Its fields are config.json's, with transformers' defaults."""

    model_types: ClassVar[list[str]]
    unbuilt: ClassVar[Unbuilt] = {}  # beyond those that are refused for every family
    default_rope: ClassVar[Json] = {}  # for a file with neither rope_scaling nor rope_parameters
    default_dtype: ClassVar[str] = "float32"  # for a file that names none
    windowed_type: ClassVar[str] = LAYER_TYPES[1]  # in layer_types
    layer_types: list[str] | None = None

    @classmethod
    def as_published(cls, raw: Json) -> Json:
        """For a family whose settings transformers saves in a form of their own."""
        return raw

    def parts(self) -> Json:
        """The fields of `ModelConfig` that are not simply this family's field of the same name."""
        return {}

    def with_fields(self, **more: object) -> Json:
        return msgspec.structs.asdict(self) | more

    @property
    def layers(self) -> list[int]:
        return list(range(self.num_hidden_layers))

    def windows(self, window: int = 0, layers: Collection[int] | None = None) -> list[int]:
        """Those layers have the window, or all of them, unless layer_types says which."""
        if window < 0:
            raise ValueError("sliding_window must not be negative")
        if self.layer_types is None:
            windowed = set(self.layers if layers is None else layers)
            return [window * (index in windowed) for index in self.layers]
        kinds = LAYER_TYPES[0], self.windowed_type
        if len(self.layer_types) != self.num_hidden_layers or not set(self.layer_types) <= set(kinds):
            raise ValueError(f"layer_types must have one of these for each layer: {', '.join(kinds)}")
        return [window * kinds.index(kind) for kind in self.layer_types]


def known_families() -> dict[str, type[Family]]:
    modules = (importlib.import_module(each.name) for each in pkgutil.iter_modules(__path__, f"{__name__}."))
    members = (each for module in modules for each in vars(module).values() if isinstance(each, type))
    return {each.__name__: each for each in members if "model_types" in vars(each)}


class UnknownArchitecture(ValueError):
    def __init__(self, found: str) -> None:
        super().__init__(f"architecture {found} is not supported; these are: {', '.join(known_families())}")
        self.found = found


def families_of(raw: Json) -> list[type[Family]]:
    """vLLM and SGLang go by architectures and transformers by model_type, so a file may name two."""
    known, model_type = known_families(), raw.get("model_type")
    named = msgspec.convert(raw, _Names).architectures
    by_name = [family for name, family in known.items() if name in named]
    by_type = [family for family in known.values() if model_type in family.model_types]
    if not (by_name if named else by_type):
        found = ", ".join(named) or model_type or "(none given)"
        raise UnknownArchitecture(found)
    if model_type and not by_type:
        types = ", ".join(name for family in known.values() for name in family.model_types)
        raise ValueError(f"model_type {model_type!r} is not supported; these are: {types}")
    return list(dict.fromkeys(by_name + by_type))


class _Names(msgspec.Struct):
    architectures: list[str] = []
