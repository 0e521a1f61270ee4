"""Loads a module of transformers, and serves it only if our paged path gives the module's own logits."""

import dataclasses
import logging
import random
from array import array
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError
from engine.cache.layout import KVLayout
from engine.kernels.reference import TorchKernels
from engine.models.checkpoint.loader import WeightLoader
from engine.models.fallback.model import TransformersModel
from engine.models.fallback.weights import in_float32, load_module, pack_products
from engine.models.interface import Model
from engine.models.survey.plug import Unserved, refusing
from engine.runner.batches import batch_of
from engine.runner.pools import allocate_pool
from engine.scheduler.step import Kind, Span

log = logging.getLogger(__name__)

PAGE_SIZE, PROMPT, FIRST_CHUNK, NEIGHBOUR = 8, 19, 11, 6
PAGES = array("i", [3, 0, 2]), array("i", [1])
TOLERANCE = 2e-3  # in float32, as a share of how much the logits vary


def load_fallback(loader: WeightLoader, folder: Path, *, dummy: bool) -> Model:
    assert loader.config.fallback
    name = loader.config.fallback.architecture
    log.warning("%s runs through transformers, which is slower than a native family", name)
    try:
        with refusing("loading it"):
            module = load_module(folder, loader.dtype, loader.device, dummy=dummy)
        with refusing("checking it"), torch.no_grad():
            _check(loader, module)
            pack_products(module, loader.config, loader.kernels, loader.dtype)
            model = TransformersModel(loader, module)
            if not all(each.isfinite().all() for each in _paged(model, *_sequences(loader))):
                raise Unserved(f"its logits are not finite in {loader.dtype}, so try another --dtype")
    except Unserved as error:
        raise UserError(
            f"{name} in {folder} cannot be served through transformers: {error}. "
            "Check that config.json belongs to these weights, or choose another --model."
        ) from None
    return model


def _check(loader: WeightLoader, module: Any) -> None:
    """In float32, where rounding hides no fault. The kernels have had a check of their own."""
    prompt, neighbour, far = _sequences(loader)
    tokens = [torch.tensor([each], device=loader.device) for each in (prompt, neighbour)]
    with in_float32(module):
        # A padding mask keeps transformers from taking any token for padding.
        expected = [
            module(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **more).logits[0]
            for ids, more in zip(tokens, [{}, {"position_ids": far[None]}], strict=True)
        ]
        exact = dataclasses.replace(loader, kernels=TorchKernels(), dtype=torch.float32)
        found = _paged(TransformersModel(exact, module), prompt, neighbour, far)
    parts = slice(FIRST_CHUNK), slice(FIRST_CHUNK, None)
    stages = [
        (found[0][parts[0]], expected[0][parts[0]], "so it has a state or positions outside attention"),
        (found[0][parts[1]], expected[0][parts[1]], "so a sequence at the end of the context changes others"),
        (found[1], expected[1], "so it treats the end of the context in a way of its own"),
    ]
    for ours, theirs, meaning in stages:
        # The median, since a near tie between two experts may change a row or two.
        error = float(((ours - theirs).std(1) / theirs.std(1).clamp(min=1e-20)).median())
        if not error <= TOLERANCE:
            raise Unserved(f"with paged attention its logits differ from its own by {error:.1%}, {meaning}")


def _sequences(loader: WeightLoader) -> tuple[list[int], list[int], Tensor]:
    """A prompt, another sequence, and the positions of that one: the last of the context."""
    context = loader.config.max_position_embeddings
    if context < PROMPT:
        raise Unserved(f"its context of {context} tokens is too short to check")
    tokens = random.Random(0).choices(range(loader.config.vocab_size), k=PROMPT + NEIGHBOUR)
    return tokens[:PROMPT], tokens[PROMPT:], torch.arange(context - NEIGHBOUR, context, device=loader.device)


def _paged(model: Model, prompt: list[int], neighbour: list[int], far: Tensor) -> tuple[Tensor, Tensor]:
    """The logits of both. The prompt has two chunks, and the second is batched beside the neighbour."""
    layout = KVLayout.of(model.config, PAGE_SIZE, model.dtype.itemsize)
    pool = allocate_pool(layout, sum(map(len, PAGES)), model.dtype, model.device)
    first = batch_of([Span(Kind.CHUNK, prompt[:FIRST_CHUNK], 0, PAGES[0], [])], PAGE_SIZE, model.device)
    spans = [
        Span(Kind.CHUNK, neighbour, 0, PAGES[1], []),
        Span(Kind.CHUNK, prompt[FIRST_CHUNK:], FIRST_CHUNK, PAGES[0], []),
    ]
    second = batch_of(spans, PAGE_SIZE, model.device)
    second.positions[:NEIGHBOUR] = far
    early, both = (model.logits(model.forward(batch, pool)) for batch in (first, second))
    return torch.cat([early, both[NEIGHBOUR:]]), both[:NEIGHBOUR]
