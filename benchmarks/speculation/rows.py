"""The workloads, their targets, and how each server speculates on them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers import install
from benchmarks.peers.setups import CLIENTS, Bench, Drafter, Setup
from benchmarks.speculation import prompts
from common import hub
from common.settings import DEFAULT_MODEL

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Row(NamedTuple):
    title: str
    prompts: Callable[[Path], list[str]]  # from the cache's folder
    samples: int
    max_tokens: int
    of_off: float  # the target, as a multiple of the speed without speculation
    of_peer: float | None = None
    temperature: float = 0.0
    clients: int = 1
    model: str = DEFAULT_MODEL
    flags: tuple[str, ...] = ()  # of the pair that speculates
    peers: tuple[tuple[str, Setup], ...] = ()  # each one's best setup comes before its others


def weights(model: str) -> Path:
    return hub.download(model, None, hub.SMALL_FILES + hub.WEIGHT_FILES)


def llama_ngram(match: int, drafts: int) -> Setup:
    """`ngram-simple` searches the request's own tokens, and keeps nothing for the next request."""
    sizes = "--spec-ngram-simple-size-n", match, "--spec-ngram-simple-size-m", drafts
    title = f"ngram-simple, matches of {match}, {drafts} drafts"
    return Setup("float16", drafter=Drafter(title, lambda _: ("--spec-type", "ngram-simple", *sizes)))


def llama_draft_model(drafts: int, least_probability: float) -> Setup:
    def flags(bench: Bench) -> list[object]:
        return [
            *("--spec-type", "draft-simple"),
            *("--spec-draft-model", install.gguf(bench.cache, weights(DEFAULT_MODEL), "int8")),
            *("--spec-draft-n-max", drafts, "--spec-draft-p-min", least_probability),
        ]

    title = f"135M in q8_0, {drafts} drafts, p-min {least_probability:g}"
    return Setup("float16", drafter=Drafter(title, flags))


def vllm_ngram(shortest: int, longest: int, drafts: int) -> Setup:
    sizes = {"prompt_lookup_min": shortest, "prompt_lookup_max": longest, "num_speculative_tokens": drafts}
    config = json.dumps({"method": "ngram", **sizes})
    title = f"ngram, matches of {shortest} to {longest}, {drafts} drafts"
    return Setup("float32", drafter=Drafter(title, lambda _: ("--speculative-config", config)))


def vllm_draft_model(drafts: int) -> Setup:
    def flags(_: Bench) -> list[object]:
        model = str(weights(DEFAULT_MODEL))
        config = {"method": "draft_model", "model": model, "num_speculative_tokens": drafts}
        return ["--speculative-config", json.dumps(config)]

    return Setup("float32", drafter=Drafter(f"135M, {drafts} drafts", flags))


ROWS = {
    "edit": Row(
        "one stream that quotes or edits",
        prompts.edits,
        samples=24,
        max_tokens=160,
        of_off=2.5,
        of_peer=1.2,
        peers=(
            *(("llama.cpp", llama_ngram(*sizes)) for sizes in ((3, 48), (4, 48), (4, 32), (3, 16))),
            *(("vllm", vllm_ngram(2, 5, drafts)) for drafts in (32, 16)),
        ),
    ),
    "prose": Row(
        "one stream of fresh prose", prompts.questions, samples=54, max_tokens=64, of_off=0.98, temperature=1
    ),
    "crowd": Row(
        f"{CLIENTS} clients of fresh prose",
        prompts.questions,
        samples=12,
        max_tokens=64,
        of_off=0.98,
        temperature=1,
        clients=CLIENTS,
    ),
    "draft": Row(
        "chat, with a draft model",
        prompts.questions,
        samples=10,
        max_tokens=96,
        of_off=1.25,
        model=LARGER_MODEL,
        flags=(
            f"--speculative-draft-model-path={DEFAULT_MODEL}",
            "--speculative-draft-model-quantization=int8",
        ),
        peers=(
            *(("llama.cpp", llama_draft_model(*limits)) for limits in ((2, 0), (1, 0), (3, 0), (7, 0.7))),
            *(("vllm", vllm_draft_model(drafts)) for drafts in (1, 2)),
        ),
    ),
}
