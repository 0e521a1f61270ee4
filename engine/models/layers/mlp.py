"""The dense MLP and the mixture of experts. Each rank has a slice of the inner width."""

import torch
from torch import Tensor

from engine.kernels.matrix import Matrix
from engine.models.checkpoint.loader import WeightLoader
from engine.models.config import Experts
from engine.models.layers.context import ForwardContext


class Mlp:
    def __init__(self, loader: WeightLoader, prefix: str) -> None:
        self._kernels = loader.kernels
        self._gate_up = loader.projection(prefix, "gate_proj", "up_proj")
        self._down = loader.projection(prefix, "down_proj")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.group.sum(self.partial(x))

    def partial(self, x: Tensor) -> Tensor:
        """This rank's term of the sum."""
        return self._down.forward(self._kernels.silu_mul(self._gate_up.forward(x)))


class Mixture:
    """Every rank has a slice of every expert, so that ranks have equal work however tokens are routed."""

    def __init__(self, loader: WeightLoader, prefix: str, experts: Experts) -> None:
        self._kernels, self._experts = loader.kernels, experts
        # In float32, since a rounded score changes the choice, and not just the result's last digit.
        router = loader.matrix(f"{prefix}.gate.weight", torch.float32).dense(torch.float32)
        self._router, self._bias = loader.kernels.pack(Matrix(router)), None
        if experts.sigmoid:
            self._bias = loader.vector(f"{prefix}.gate.e_score_correction_bias", torch.float32)
        self._gate_up = loader.stack(f"{prefix}.experts", experts.num_experts, "gate_proj", "up_proj")
        self._down = loader.stack(f"{prefix}.experts", experts.num_experts, "down_proj")
        self._shared = Mlp(loader, f"{prefix}.shared_experts") if experts.n_shared_experts else None

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        chosen, shares = self._route(self._kernels.linear(x, self._router, torch.float32))
        out = self._kernels.experts(x, self._gate_up, self._down, chosen, shares)
        return context.group.sum(out.add_(self._shared.partial(x)) if self._shared else out)

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        experts = self._experts
        if self._bias is None:
            ranking = scores = logits.softmax(1)
        else:
            # torch's own sigmoid rounds the last items of a tensor differently from the others.
            scores = logits.neg_().exp_().add_(1).reciprocal_()
            ranking = scores + self._bias
        if closed := experts.n_group - experts.topk_group:
            groups = ranking.unflatten(1, (experts.n_group, -1))
            merits = groups.topk(2 if experts.sigmoid else 1).values.sum(2, keepdim=True)
            worst = merits.topk(closed, 1, largest=False).indices
            ranking = groups.scatter(1, worst.expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
        chosen = ranking.topk(experts.num_experts_per_tok).indices
        shares = scores.gather(1, chosen)
        if experts.norm_topk_prob:
            shares /= shares.sum(1, keepdim=True) + 1e-20
        return chosen, shares.mul_(experts.routed_scaling_factor)
