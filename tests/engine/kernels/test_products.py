import pytest
import torch

from engine.kernels.matrix import Matrix
from engine.kernels.triton import products
from tests.engine.kernels.subjects import F32, INTERPRETED_16, NATIVE, ORACLE, TOLERANCE, only_on


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 16, 131, 400])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2), (70, 38), (192, 576)])
def test_linear(on_cpu, rows, outputs, inputs):
    x, weight = on_cpu.randn(rows, inputs), on_cpu.randn(outputs, inputs) / inputs**0.5
    packed, expected = on_cpu.kernels.pack(Matrix(weight)), x.double() @ weight.double().T
    wide = on_cpu.kernels.linear(x, packed, F32)
    on_cpu.check(wide, expected, TOLERANCE[F32])
    assert torch.equal(on_cpu.kernels.linear(x, packed, on_cpu.dtype), wide.to(on_cpu.dtype))


@only_on(*NATIVE, INTERPRETED_16)
@pytest.mark.parametrize("kind", [None, "int8", "fp8", 128, 32, 6])
@pytest.mark.parametrize(("rows", "shape"), [(1, (70, 300)), (139, (130, 198)), (5, (3, 20, 38))])
def test_linear_in_8_bits_and_with_a_matrix_for_each_head(subject, rows, shape, kind):
    weight = subject.matrix(shape, kind)
    heads = weight.dense(F32).view(-1, *shape[-2:])
    x = subject.randn(rows, len(heads) * shape[-1])
    expected = (x.float().view(rows, len(heads), 1, -1) * heads).sum(3).flatten(1)
    subject.check(subject.kernels.linear(x, subject.kernels.pack(weight), subject.dtype), expected)
    subject.check(ORACLE.linear(x, weight, subject.dtype), expected)


@only_on(*NATIVE, INTERPRETED_16)
@pytest.mark.parametrize(
    ("tokens", "experts", "count", "kind"),
    [(1, 12, 3, None), (9, 5, 2, "int8"), (7, 3, 1, 32), (140, 3, 2, "fp8")],
)
def test_experts(subject, monkeypatch, tokens, experts, count, kind):
    monkeypatch.setattr(products, "ROW_BLOCK", 64)  # so that few rows fill several
    gate_up, down = subject.matrix((experts, 2 * 42, 70), kind), subject.matrix((experts, 70, 42), kind)
    x, shares = subject.randn(tokens, 70), torch.rand(tokens, count).to(subject.device)
    chosen = (
        (torch.rand(tokens, experts) * torch.arange(1, experts + 1)).topk(count).indices.to(subject.device)
    )
    ours = subject.kernels.experts(x, *map(subject.kernels.pack, (gate_up, down)), chosen, shares)
    wide = (Matrix(each.dense(F32)) for each in (gate_up, down))
    subject.check(ours, ORACLE.experts(x.float(), *wide, chosen, shares))


@pytest.mark.parametrize("kind", [None, "int8"])
def test_embedding_reads_the_packed_weight(subject, kind):
    weight = subject.matrix((131, 38), kind)
    tokens = torch.tensor([0, 130, 64, 63, 0], dtype=torch.int32, device=subject.device)
    ours = subject.kernels.embed(tokens, subject.kernels.pack(weight), subject.dtype)
    assert torch.equal(ours, weight.dense(subject.dtype)[tokens])
