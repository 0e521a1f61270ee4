"""How a mixture's tokens choose their experts, in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Routing(NamedTuple):
    top_k: int  # how many experts a token chooses
    groups: int = 1  # the experts form equal groups,
    open_groups: int = 1  # and a token chooses within its best few
    normalize: bool = False  # the chosen scores, to a sum of 1
    scale: float = 1.0  # multiplies them after that
    shared: int = 0  # how many more experts follow the routed ones. Every token takes those, at a share of 1
    bias: Tensor | None = None  # only ranks. With it the scores are sigmoids, and without it a softmax
    sigmoid: bool = False  # they are sigmoids even without that bias, and the logits rank
    logit_bias: Tensor | None = None  # in float32


def choose_experts(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Overwrites `logits`."""
    if routing.logit_bias is not None:
        logits += routing.logit_bias
    if routing.bias is None and not routing.sigmoid:
        ranking = scores = logits.softmax(1)
    else:
        # torch's own sigmoid rounds the last items of a tensor differently from the others.
        scores = (logits.neg() if routing.bias is None else logits.neg_()).exp_().add_(1).reciprocal_()
        ranking = logits if routing.bias is None else scores + routing.bias
    if closed := routing.groups - routing.open_groups:
        groups = ranking.unflatten(1, (routing.groups, -1))
        merits = groups.topk(1 if routing.bias is None else 2).values.sum(2, keepdim=True)
        worst = merits.topk(closed, 1, largest=False).indices
        ranking = groups.scatter(1, worst.expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    chosen = ranking.topk(routing.top_k).indices
    shares = scores.gather(1, chosen)
    if routing.normalize:
        shares /= shares.sum(1, keepdim=True) + 1e-20
    shares *= routing.scale
    if not routing.shared:
        return chosen, shares
    tokens, routed = logits.shape
    always = torch.arange(routed, routed + routing.shared, device=chosen.device).expand(tokens, -1)
    return torch.cat([chosen, always], 1), functional.pad(shares, (0, routing.shared), value=1.0)


def near_ties(logits: Tensor, routing: Routing, noise: torch.Generator) -> Tensor:
    """Which rows choose otherwise after a nudge, and so may in two kernels that are both right."""
    chosen = choose_experts(logits.clone(), routing)[0]
    nudges = torch.randn(4, *logits.shape, generator=noise, device=logits.device) * 1e-3
    tied = torch.zeros(len(logits), dtype=torch.bool, device=logits.device)
    for nudge in torch.cat([nudges, -nudges]):
        # A sigmoid near 1 no longer follows its logit, so the bias moves too.
        nudged = routing if routing.bias is None else routing._replace(bias=routing.bias + nudge / 100)
        tied |= (choose_experts(logits + nudge, nudged)[0] != chosen).any(1)
    return tied
