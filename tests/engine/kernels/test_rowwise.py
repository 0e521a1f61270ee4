import pytest
import torch

from engine.kernels import cpu
from tests.engine.kernels.subjects import (
    ORACLE,
)


def test_the_cpu_kernels_were_built_for_this_processor():
    wanted = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
    assert wanted in cpu.usable_instruction_sets()


@pytest.mark.parametrize(("heads", "dim", "width"), [(1, 40, 48), (11, 128, 1600), (3, 10, 30)])
def test_norm_heads(subject, heads, dim, width):
    x, weight = subject.randn(3, width), subject.randn(heads, dim)
    expected = x.clone()
    ORACLE.norm_heads(expected, weight, 0.1)
    subject.kernels.norm_heads(x, weight, 0.1)
    subject.check(x, expected)


@pytest.mark.parametrize(("rows", "width"), [(1, 2), (3, 38), (40, 576)])
@pytest.mark.parametrize("add", [False, True])
def test_add_norm(subject, rows, width, add):
    x, residual, weight = subject.randn(rows, width), subject.randn(rows, width), subject.randn(width)
    x, summed = x if add else None, residual.clone()
    expected = ORACLE.add_norm(x, summed, weight, 0.1)
    subject.check(subject.kernels.add_norm(x, residual, weight, 0.1), expected)
    assert torch.equal(residual, summed)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("rows", "width"), [(1, 2), (3, 38), (20, 1536)])
def test_silu_mul(subject, rows, width):
    gate_up = subject.randn(rows, 2 * width) * 4
    gate_up[0, :2] = torch.tensor([-1000.0, 1000.0])
    subject.check(subject.kernels.silu_mul(gate_up), ORACLE.silu_mul(gate_up.float()))
