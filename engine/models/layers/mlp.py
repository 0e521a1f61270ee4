"""The dense MLP and the mixture of experts. Each rank has a slice of the inner width."""

import torch
from torch import Tensor

from engine.kernels.routing import Routing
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
        self._kernels, stacked = loader.kernels, loader.stackable(prefix, experts)
        self._router = loader.kernels.pack(loader.exact_matrix(f"{prefix}.gate.weight"))
        bias = f"{prefix}.gate.e_score_correction_bias"
        self._routing = Routing(
            top_k=experts.num_experts_per_tok,
            groups=experts.n_group,
            open_groups=experts.topk_group,
            normalize=experts.norm_topk_prob,
            scale=experts.routed_scaling_factor,
            shared=stacked,
            bias=loader.vector(bias, torch.float32) if experts.sigmoid else None,
        )
        self._gate_up = loader.stack(prefix, experts, stacked, "gate_proj", "up_proj")
        self._down = loader.stack(prefix, experts, stacked, "down_proj")
        self._shared = Mlp(loader, f"{prefix}.shared_experts") if experts.n_shared_experts > stacked else None

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        chosen, shares = self._kernels.route(x, self._router, self._routing)
        out = self._kernels.experts(x, self._gate_up, self._down, chosen, shares)
        return context.group.sum(out.add_(self._shared.partial(x)) if self._shared else out)
