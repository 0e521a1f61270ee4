"""Makes Triton's interpreter fit to test with."""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from engine.kernels.triton.card import H100, Card

TYPES = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float32: torch.float32,
}
_patch_lang, _patched_for = interpreter._patch_lang, set()


def card_of(device):
    """Grids follow the card, and in the interpreter each program costs milliseconds."""
    return Card.of(device) if torch.device(device).type == "cuda" else H100._replace(multiprocessors=2)


def prepare(monkeypatch):
    # Its own rounding to FP8 loses the carry into the exponent, so that 1.97 becomes 1. A GPU's does not.
    monkeypatch.setattr(interpreter, "_convert_float", _convert)
    # It checks each sum of integers for overflow, at ten times the sum's cost, and then drops the verdict.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter, "_patch_lang", _patch_once)


def _patch_once(function):
    """Triton would swap its whole language for the interpreted one again at each call within a kernel."""
    if function.__module__ not in _patched_for:
        _patched_for.add(function.__module__)
        _patch_lang(function)
    return interpreter._LangPatchScope()


def _convert(items, source, target, rounding):
    given = torch.frombuffer(bytearray(items.tobytes()), dtype=TYPES[source])
    converted = given.to(TYPES[target]).view(torch.uint8).numpy()
    return converted.view(np.dtype(f"uint{target.primitive_bitwidth}")).reshape(items.shape)
