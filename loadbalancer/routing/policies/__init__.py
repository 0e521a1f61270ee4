"""Each `--policy` is the module of its name, with a `pick` function that takes one of the candidates."""

from collections.abc import Callable
from importlib import import_module
from random import Random
from typing import NamedTuple

from msgspec import Struct

from loadbalancer.routing.fleet import Worker


class PickContext(Struct):
    cost: Callable[[Worker], float] | None  # of the request, in seconds. None for a migration, or a model
    rounds_idle: Callable[[Worker], int]  # how often the whole fleet could have been picked since it was
    slack: float  # seconds of delay that nobody notices
    rng: Random


class RoutingPolicy(NamedTuple):
    name: str
    pick: Callable[[list[Worker], PickContext], Worker]
    uses_cache: bool  # so prompts are hashed, workers report their caches, and prefixes are fetched


def policy_named(name: str) -> RoutingPolicy:
    module = import_module(f"{__name__}.{name.replace('-', '_')}")
    return RoutingPolicy(name, module.pick, getattr(module, "USES_CACHE", False))
