"""The AMX build's GEMM on any x86-64 processor. Plain C stands in for the unit, as Intel's manual defines it.

Where the processor has AMX, the other tests run the real build.
"""

import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from engine.kernels import cpu
from engine.kernels.matrix import Matrix
from tests.engine.kernels.subjects import ORACLE

UNIT = r"""
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
static _Thread_local union { float sums[16][16]; uint16_t pairs[16][32]; } tiles[8];
static _Thread_local int configured;
#define wide(half) (union { uint32_t bits; float value; }){(uint32_t)(half) << 16}.value
static inline void _tile_loadconfig(const void *any) {
    const uint8_t *bytes = any;
    configured = bytes[0] == 1;
    for (int tile = 0; tile < 8; tile++) configured &= bytes[16 + 2 * tile] == 64 && bytes[48 + tile] == 16;
}
#define _tile_zero(tile) memset(&tiles[tile], configured ? 0 : 0xff, 1024)
#define _tile_loadd(tile, from, stride) \
    for (int r = 0; r < 16; r++) memcpy(tiles[tile].sums[r], (const char *)(from) + r * (stride), 64)
#define _tile_stored(tile, to, stride) \
    for (int r = 0; r < 16; r++) memcpy((char *)(to) + r * (stride), tiles[tile].sums[r], 64)
#define _tile_dpbf16ps(c, a, b) \
    for (int m = 0; m < 16; m++) for (int k = 0; k < 32; k++) for (int n = 0; n < 16; n++) \
        tiles[c].sums[m][n] += wide(tiles[a].pairs[m][k]) * wide(tiles[b].pairs[k / 2][2 * n + k % 2])
"""


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    folder = tmp_path_factory.mktemp("amx")
    (folder / "unit.h").write_text(UNIT)
    flags = ["-shared", "-fPIC", "-pthread", "-DISA=plain_amx", "-DAMX", "-include", folder / "unit.h"]
    sources = Path(cpu.__file__).parent.glob("csrc/*.c")
    subprocess.run(
        ["cc", *flags, f"-I{sysconfig.get_path('include')}", *sources, "-o", folder / "amx.so"], check=True
    )
    spec = importlib.util.spec_from_file_location("_plain_amx", folder / "amx.so")
    return importlib.util.module_from_spec(spec)


@pytest.mark.parametrize("inputs", [96, 70])
def test_each_row_has_the_same_bits_in_any_batch(module, monkeypatch, inputs):
    monkeypatch.setitem(sys.modules, "engine.kernels.cpu._plain_amx", module)
    kernels = cpu.CpuKernels("plain-amx", torch.bfloat16, 2)
    x, weight = torch.randn(37, inputs).bfloat16(), Matrix(torch.randn(45, inputs).bfloat16())
    packed = kernels.pack(weight)
    whole = kernels.linear(x, packed, torch.float32)
    torch.testing.assert_close(
        whole, ORACLE.linear(x.float(), Matrix(weight.values.float()), torch.float32), atol=1e-4, rtol=0
    )
    for rows in (slice(0, 1), slice(3, 19), slice(20, 37)):
        assert torch.equal(kernels.linear(x[rows], packed, torch.float32), whole[rows])
