import pytest
import torch

from engine.kernels.matrix import Matrix
from engine.kernels.routing import Routing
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


ROUTINGS = {
    "softmax": (8, Routing(2), False),
    "softmax in groups": (12, Routing(3, 4, 2, scale=1.5, shared=2), False),
    "sigmoid in groups": (30, Routing(5, 6, 3, normalize=True, scale=2.5, shared=1), True),
    "all of one group": (6, Routing(3, 2, 1, normalize=True), True),
}


def router(subject, name, dtype):
    experts, routing, biased = ROUTINGS[name]
    bias = torch.randn(experts).to(subject.device) - 1 if biased else None
    weight = torch.randn(experts, 70).to(subject.device, dtype) / 70**0.5
    return Matrix(weight), routing._replace(bias=bias)


@only_on(*NATIVE, INTERPRETED_16)
@pytest.mark.parametrize("name", ROUTINGS)
@pytest.mark.parametrize("wide", [False, True])
def test_routing_is_exact_in_any_dtype(subject, name, wide):
    (weight, routing), x = router(subject, name, F32 if wide else subject.dtype), subject.randn(9, 70)
    chosen, shares = subject.kernels.route(x, subject.kernels.pack(weight), routing)
    expected = ORACLE.route(x, weight, routing)
    assert torch.equal(chosen, expected[0])
    subject.check(shares, expected[1], TOLERANCE[F32])


@only_on(*NATIVE, INTERPRETED_16)
@pytest.mark.parametrize("name", ROUTINGS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_anything_chooses_experts_that_exist(subject, name):
    (weight, routing), x = router(subject, name, subject.dtype), subject.randn(4, 70)
    x[0], x[1, 3], x[2], x[3] = torch.nan, torch.inf, 0, x[3] * 1e4
    for row in subject.kernels.route(x, subject.kernels.pack(weight), routing)[0].tolist():
        assert len(set(row) & set(range(len(weight.values) + routing.shared))) == len(row)
