"""Compiles variants for their cards, on all cores, and reads what the compiler made of them."""

import importlib
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import triton_key

from common.host.cores import usable_cores

FORKS = multiprocessing.get_context("forkserver")
triton_key()  # it hashes all of Triton, and the forks inherit the result


class Binary(NamedTuple):
    variant: object
    registers: int
    spilled_bytes: int  # by each thread
    shared_bytes: int
    tensor_memory_columns: int
    narrow_products: list[int]  # the rows of each `tl.dot` whose numbers have 8 or 16 bits
    instructions: set[str]  # those for tensor cores

    def __repr__(self):
        usage = f"{self.registers} registers, {self.spilled_bytes} bytes spilled, {self.shared_bytes} shared"
        return f"{self.variant}: {usage}, {' and '.join(sorted(self.instructions)) or 'no tensor cores'}"


class Compiler:
    def __init__(self, every_variant):
        """Otherwise the first variant on a path stands for the others."""
        self._every_variant, self._jobs = every_variant, {}
        self._threads = ThreadPoolExecutor(usable_cores())
        FORKS.set_forkserver_preload(
            [__name__, "engine.kernels.triton.kernel_set", "tests.fake_cuda.launches"]
        )

    def start(self, variant):
        key = (
            (variant.path, str(variant.constants), str(variant.attributes))
            if self._every_variant
            else variant.path
        )
        if key not in self._jobs:
            self._jobs[key] = self._threads.submit(_compile_apart, variant)
        return self._jobs[key]

    def binaries(self, variants):
        return [job.result() for job in dict.fromkeys(map(self.start, variants))]

    def close(self):
        self._threads.shutdown(cancel_futures=True)


def _compile_apart(variant):
    """Triton keeps the FP8 conversions of a process's first card, and would use them for all others."""
    with ProcessPoolExecutor(1, FORKS, os.nice, (5,)) as process:  # the test that feeds them must stay ahead
        return process.submit(_compile, variant).result()


def _compile(variant):
    kernel = getattr(importlib.import_module(variant.module), variant.kernel)
    source = ASTSource(kernel, variant.signature, variant.constants, variant.attributes)
    try:
        compiled = triton.compile(source, GPUTarget("cuda", variant.architecture, 32), variant.options)
    except Exception as error:  # Triton's own do not all survive the way to another process
        raise RuntimeError(
            f"cannot compile {variant}:\n{str(error)[:2000]}\n{error.__cause__ or ''}"
        ) from None
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    products = re.findall(r"tt\.dot .*? : tensor<(?:\d+x)?(\d+)x\d+x(?:bf16|f16|f8|i8)", compiled.asm["ttir"])
    instructions = re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", compiled.asm["ptx"])
    shared, columns = compiled.metadata.shared, compiled.metadata.tmem_size or 0
    return Binary(variant, registers, stack, shared, columns, list(map(int, products)), set(instructions))
