"""Matrices of 4-bit codes, and of 8-bit ones with zero points, in every kernel set."""

import pytest
import torch

from engine.kernels.int4 import rounded_to_int4
from engine.kernels.matrix import FP8, Matrix
from engine.kernels.triton import products
from engine.models.checkpoint.seeded import random_codes
from engine.models.quantization import INT4, INT8, MXFP4, NVFP4, Scheme
from tests.engine.kernels.subjects import F32, GPU_CASES, INTERPRETED_16, NATIVE, ORACLE, only_on
from tests.engine.kernels.test_products import by_each_candidate

SCHEMES = {
    "int4": INT4,
    "int4 by row": Scheme("int4", 4, zeros=True),
    "int4 in sixes": Scheme("int4", 4, 6, zeros=True),
    "int4 ordered": Scheme("gptq", 4, 128, zeros=True, ordered=True),
    "int8 ordered": Scheme("gptq", 8, 48, zeros=True, ordered=True),
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
}


def coded(subject, scheme, *shape):
    if len(shape) == 3:
        return Matrix.stacked(shape[0], lambda _: coded(subject, scheme, *shape[1:]))
    matrix = random_codes(scheme, *shape, torch.default_generator)
    if scheme.ordered:  # with padding, and another order in each matrix
        wide = random_codes(scheme, shape[0], 2 * shape[1], torch.default_generator)
        matrix = wide._replace(order=torch.randperm(2 * shape[1]).int()).columns(slice(0, shape[1]))
    if scheme == INT4:  # as rounding makes them, with a sign
        matrix = matrix._replace(scales=(matrix.scales * torch.randn(matrix.scales.shape).sign()).bfloat16())
    if scheme == NVFP4:
        matrix = matrix._replace(factors=matrix.factors * (torch.rand(shape[0], 1) + 0.5))
    return matrix.to(subject.device, subject.dtype)


def test_what_each_code_stands_for():
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8)
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    fp4 = Matrix(codes, torch.tensor([[127, 129]], dtype=torch.uint8), 8, fp4=True)
    assert fp4.dense(F32).tolist() == [sizes + [-4 * each for each in sizes]]
    assert Matrix(codes, torch.ones(1, 1)).dense(F32).tolist() == [list(range(-8, 8))]


@only_on(*NATIVE, INTERPRETED_16)
@pytest.mark.parametrize("name", SCHEMES)
def test_linear(subject, name):
    for rows, shape in [(1, (200 if subject.interpreted else 840, 300)), (11, (2, 70, 198))]:
        weight = coded(subject, SCHEMES[name], *shape)
        x = subject.randn(rows, weight.shape.numel() // shape[-2])
        ours = subject.kernels.linear(x, subject.kernels.pack(weight), F32)
        # The C kernels keep 15 bits of a bfloat16 model's inputs.
        close = x.is_cpu and not subject.interpreted and x.dtype != F32
        subject.check(ours, ORACLE.linear(x.float(), weight, F32), 3e-4 if close else None)


@pytest.mark.parametrize("name", ["int4", "mxfp4"])
def test_inputs_of_any_size(on_cpu, name):
    weight, x = coded(on_cpu, SCHEMES[name], 40, 96), on_cpu.randn(6, 96)
    x[0], x[1], x[2], x[3, 40], x[4, 7], x[5, 90] = 0, x[1] * 1e-20, x[2] * 1e15, 3e4, torch.nan, torch.inf
    ours, expected = (
        on_cpu.kernels.linear(x, on_cpu.kernels.pack(weight), F32),
        ORACLE.linear(x.float(), weight, F32),
    )
    errors = (ours - expected).abs().amax(1)
    assert (errors[:4] <= 3e-4 * expected[:4].abs().amax(1)).all()
    assert not ours[4:].isfinite().any()


@only_on(*GPU_CASES, INTERPRETED_16)
@pytest.mark.parametrize(("rows", "name"), [(3, "nvfp4"), (131, "int4 ordered")])
def test_every_candidate_of_linear(subject, rows, name):
    weight, x = coded(subject, SCHEMES[name], 70, 512), subject.randn(rows, 512)
    for ours in by_each_candidate(subject, "linear", x, weight, subject.dtype):
        subject.check(ours, ORACLE.linear(x.float(), weight, F32))


@only_on(*NATIVE, INTERPRETED_16)
@pytest.mark.parametrize("name", ["int4 ordered", "nvfp4", "mxfp4"])
def test_experts(subject, name):
    weights = coded(subject, SCHEMES[name], 3, 84, 70), coded(subject, SCHEMES[name], 3, 70, 42)
    x, (shares, chosen) = subject.randn(5, 70), torch.rand(5, 3).to(subject.device).topk(2)
    ours = subject.kernels.experts(x, *map(subject.kernels.pack, weights), chosen, shares)
    subject.check(ours, ORACLE.experts(x.float(), *weights, chosen, shares))


@pytest.mark.parametrize("name", [*SCHEMES, "int8", "fp8"])
def test_a_row_has_the_same_bits_in_any_batch_on_a_cpu(on_cpu, name):
    shape = 840, 100
    weight = on_cpu.matrix(shape, 32) if name == "fp8" else coded(on_cpu, SCHEMES.get(name, INT8), *shape)
    packed, x = on_cpu.kernels.pack(weight), on_cpu.randn(29, 100)
    whole = on_cpu.kernels.linear(x, packed, F32)
    for count in range(1, 7):
        assert torch.equal(on_cpu.kernels.linear(x[9 : 9 + count], packed, F32), whole[9 : 9 + count])
    tokens = torch.tensor([0, 839, 64, 63], dtype=torch.int32)
    assert torch.equal(on_cpu.kernels.embed(tokens, packed, on_cpu.dtype), weight.dense(on_cpu.dtype)[tokens])
    held = sum(each.nbytes for _, each in weight.tensors())
    assert packed.memory[0].nbytes < 1.4 * held


@only_on(*GPU_CASES, INTERPRETED_16)
def test_a_row_has_the_same_bits_in_any_batch_when_deterministic(subject):
    kernels, x = products.Products(deterministic=True), subject.randn(70, 256)
    weight = kernels.pack(coded(subject, INT4, 64, 256))
    assert torch.equal(kernels.linear(x, weight, F32)[66:67], kernels.linear(x[66:67], weight, F32))


@only_on(*NATIVE, INTERPRETED_16)
@pytest.mark.parametrize("dtype", [FP8, torch.float16])
def test_the_smallest_scales_are_kept(subject, dtype):
    tiny = torch.finfo(dtype).smallest_normal
    scales = (torch.arange(-7, 9)[:, None] * tiny / 8).to(dtype)
    weight = Matrix(
        torch.full((16, 8), 0x99, dtype=torch.uint8), scales, factors=torch.full((16, 1), 1 / tiny)
    )
    weight, x = weight.to(subject.device, subject.dtype), torch.ones(1, 16).to(subject.device, subject.dtype)
    assert subject.kernels.linear(x, subject.kernels.pack(weight), F32).tolist() == [list(range(-14, 18, 2))]


def test_rounding_to_int4_errs_less_than_scaling_by_the_largest_weight():
    weight = torch.randn(1500, 100, generator=torch.manual_seed(0)) * torch.logspace(-6, 3, 1500)[:, None]
    weight[7] = 0
    ours = rounded_to_int4(Matrix(weight), 32).dense(F32)
    assert not ours[7].any()
    groups, errors = weight[8:, :96].unflatten(1, (3, 32)), (ours - weight)[8:]
    scales = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    plain = ((groups / scales).round().clamp(-8, 7) * scales - groups).flatten(1)
    sizes = weight[8:].norm(dim=1, keepdim=True)
    assert (errors[:, :96] / sizes).norm() < 0.96 * (plain / sizes).norm()
    assert (errors / sizes).norm(dim=1).max() < 0.13
