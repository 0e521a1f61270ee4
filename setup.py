"""Builds the CPU kernels once for each instruction set. All else is in pyproject.toml."""

import platform
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
FLAGS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    FLAGS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}
    FLAGS["amx"] = [*FLAGS["avx512_bf16"], "-mamx-tile", "-mamx-bf16", "-DAMX"]


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        # The builds share their sources, and so the names of their object files.
        self.parallel = None
        super().build_extensions()


setup(
    ext_modules=[
        Extension(
            f"engine.kernels.cpu._{isa}",
            sources=sorted(glob("engine/kernels/cpu/csrc/*.c")),
            depends=sorted(glob("engine/kernels/cpu/csrc/*.h")),
            define_macros=[("ISA", isa), ("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=[
                "-O3",
                "-g0",
                "-fvisibility=hidden",
                "-fno-strict-aliasing",
                "-fno-wrapv",  # with Python's own -fwrapv, GCC 12 makes an inner loop that is a third slower
                "-pthread",
                *flags,
            ],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,
        )
        for isa, flags in FLAGS.items()
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
