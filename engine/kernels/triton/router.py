"""The Triton kernel that turns a token's logits into its experts and their shares."""

import triton
import triton.language as tl


@triton.jit
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    logit_bias: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    scale: float,
    COUNT: tl.constexpr,
    SHARED: tl.constexpr,
    GROUPS: tl.constexpr,
    OPEN_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program for each token. The settings are those of `Routing`, and a group has SIZE experts."""
    EXPERTS: tl.constexpr = GROUPS * SIZE
    token, groups, members = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, BLOCK_GROUPS),
        tl.arange(0, BLOCK_SIZE),
    )
    real = (groups < GROUPS)[:, None] & (members < SIZE)[None, :]
    experts = tl.where(real, groups[:, None] * SIZE + members[None, :], EXPERTS)
    row = tl.load(logits + token * EXPERTS + experts, real, -float("inf"))
    if logit_bias is not None:
        row += tl.load(logit_bias + experts, real, 0.0)
    if bias is None and SIGMOID:
        scores, ranking = tl.sigmoid(row), row
    elif bias is None:
        scores = tl.exp(row - tl.max(row))
        scores /= tl.sum(scores)
        ranking = scores
    else:
        scores = tl.sigmoid(row)
        ranking = scores + tl.load(bias + experts, real, 0.0)
    # Whatever may be chosen has a finite rank, even in a row of NaN, and all else has minus infinity.
    ranking = tl.where(real, tl.where(tl.abs(ranking) < 1e30, ranking, 0.0), -float("inf"))

    if OPEN_GROUPS < GROUPS:
        merits = tl.max(ranking, 1)
        if bias is not None:
            best = tl.min(tl.where(ranking == merits[:, None], experts, EXPERTS), 1)
            merits += tl.max(tl.where(experts == best[:, None], -float("inf"), ranking), 1)
        tied = (merits[None, :] == merits[:, None]) & (groups[None, :] < groups[:, None])
        ahead = tl.sum(((merits[None, :] > merits[:, None]) | tied).to(tl.int32), 1)
        ranking = tl.where((ahead < OPEN_GROUPS)[:, None], ranking, -float("inf"))

    choices = tl.arange(0, BLOCK_CHOICES)
    picks, weights = EXPERTS - COUNT + choices, tl.zeros([BLOCK_CHOICES], tl.float32)
    for choice in range(COUNT):
        pick = tl.min(tl.where(ranking == tl.max(ranking), experts, EXPERTS))
        picks = tl.where(choices == choice, pick, picks)
        weights = tl.where(choices == choice, tl.sum(tl.where(experts == pick, scores, 0.0)), weights)
        ranking = tl.where(experts == pick, -float("inf"), ranking)
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    at, inside = token * (COUNT + SHARED) + choices, choices < COUNT + SHARED
    tl.store(chosen + at, picks, inside)
    tl.store(shares + at, tl.where(choices < COUNT, weights * scale, 1.0), inside)
