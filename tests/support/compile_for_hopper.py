"""Compiles, for an H100 and with no GPU, each code path of the kernels that steps would launch. Prints JSON.

It runs as a program of its own, since the other tests have Triton's interpreter switched on.
"""

import json
import re
import subprocess
import tempfile
from array import array
from types import SimpleNamespace

import msgspec
import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.cache.layout import KVLayout
from engine.kernels.matrix import FP8, Matrix
from engine.kernels.triton.kernel_set import TritonKernels
from engine.models.checkpoint.loader import WeightLoader
from engine.models.checkpoint.weights import SeededWeights
from engine.models.config import parse_config
from engine.models.decoder import Decoder
from engine.runner.batches import batch_of
from engine.scheduler.step import Kind, Span
from tests.support.published import DEEPSEEK_V3, LLAMA_8B, QWEN3_30B_A3B

# Tensors there have no contents, so a step fails if it reads any on the host, as a graph's capture would.
META = torch.device("meta")
SMOLLM = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
RANK_OF_8 = {"num_attention_heads": 16, "moe_intermediate_size": 256, "first_k_dense_replace": 0}
WINDOW = {"use_sliding_window": True, "sliding_window": 4096}
# The config, the dtype, the cache's dtype, --quantization, and whether it is deterministic.
# Only the first launch on a path is compiled, so the widest model, the likeliest to spill, comes first.
MODELS = {
    "deepseek-v3-bfloat16": (DEEPSEEK_V3 | RANK_OF_8, torch.bfloat16, torch.bfloat16, None),
    "llama-8b-bfloat16": (LLAMA_8B, torch.bfloat16, torch.bfloat16, None),
    "deterministic-bfloat16": (LLAMA_8B, torch.bfloat16, torch.bfloat16, None, True),
    "smollm-int8-float32": (LLAMA_8B | SMOLLM, torch.float32, torch.float32, "int8"),
    "qwen3-30b-float16": (QWEN3_30B_A3B | WINDOW, torch.float16, FP8, None),
}
WARM_UP = [[2048], [1]]
LATER = [[1] * 16, [1, 1, 1, 7], [1, 16], [5, 1, 9], [1] * 70, [2], [1601]]
variants, compiled = set(), {}


class EmptyWeights(SeededWeights):
    """Weights with no contents, in blocks of 128 if they are FP8."""

    def vector(self, name):
        return torch.empty(self.shapes[name], device=META)

    def matrix(self, name):
        rows, columns = self.shapes[name]
        if not self.is_fp8(name):
            return Matrix(self.vector(name))
        values = torch.empty(rows, columns, dtype=FP8, device=META)
        return Matrix(values, torch.empty(rows, -(-columns // 128), device=META), 128)


def path_of(name, args, options):
    """What chooses a launch's branches and tiles. Other sizes only repeat a compilation."""
    dtypes = [getattr(each, "dtype", None) for each in args]
    match name:
        case "attend":
            return *dtypes[:2], *(options[key] for key in ("PARTITIONED", "TAIL", "WINDOW", "BLOCK_ROWS"))
        case "matmul":
            # An expert's second product is a plain one with the first one's routing.
            return *dtypes[:2], options["GATED"], options["BLOCK_ROWS"]
        case "rotate_and_cache":
            return dtypes[1], options["TAIL"]
    return options.get("ADD")


def note_variant(key, fn, **_):
    """Triton calls this for each variant that it would compile, and True stops it."""
    variants.add((fn.name, key))
    return True


def compile_only(kernel, grid):
    def launch(*args, **options):
        triton.knobs.runtime.jit_cache_hook = note_variant
        kernel.run(*args, grid=grid, warmup=True, **options)
        if (path := (kernel.__name__, path_of(kernel.__name__, args, options))) not in compiled:
            triton.knobs.runtime.jit_cache_hook = None
            binary = kernel.run(*args, grid=grid, warmup=True, **options)
            compiled[path] = describe(binary) | {"float32": args[0].dtype == torch.float32}
            kernel.device_caches.clear()  # or the next model's launches of it would go unnoted

    return launch


def load(raw, dtype, kv_dtype, quantization, deterministic=False):
    config = msgspec.structs.replace(parse_config(raw | {"num_hidden_layers": 1}), quantization=quantization)
    shape = KVLayout.of(config, 16, kv_dtype.itemsize).page_shape
    model = Decoder(
        WeightLoader(config, EmptyWeights(config, META), TritonKernels(deterministic), dtype, META)
    )
    return model, torch.empty(2, *shape, dtype=kv_dtype, device=META)


def step(model, pool, counts):
    spans = [Span(Kind.CHUNK, [0] * count, 0, array("i", [0] * -(-count // 16))) for count in counts]
    model.logits(model.forward(batch_of(spans, 16, META), pool))
    pages = torch.empty(2 * len(counts) - 1, dtype=torch.int64, device=META)
    model.kernels.checksum(pool, pages[len(counts) - 1 :], len(counts) - 1)


def describe(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    return {
        "name": binary.name,
        "registers": registers,
        "spilled": stack,
        "shared": binary.metadata.shared,
        "tensor_cores": "mma" in binary.asm["ptx"],
    }


def main():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    triton.JITFunction.__getitem__ = compile_only
    triton.runtime.cache.triton_key = str  # the cache is new, and this would hash all of Triton's library
    models = {}
    for name in MODELS:
        model = load(*MODELS[name])
        variants.clear()
        for counts in WARM_UP:
            step(*model, counts)
        warm = set(variants)
        for counts in LATER:
            step(*model, counts)
        models[name] = {"launched": [name for name, _ in variants], "late": list(variants - warm)}
    print(json.dumps({"models": models, "compiled": list(compiled.values())}))


if __name__ == "__main__":
    main()
