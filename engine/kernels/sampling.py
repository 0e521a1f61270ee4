"""What a draw's result is. cpu/csrc/sampling.c and triton/sampling.py reach it by quicker ways.

Each token that the filters keep waits for an exponentially distributed time, divided by its weight, and the
first to arrive is sampled. That is the Gumbel-max trick. A rounding error in the logits almost never changes
such a race, as it would a walk along their running sum.

A token's time comes from SplitMix64, whose nth number is `mix(start + n * STEP)`. The seed starts one such
sequence, the choice and the position pick the start of another, and the token picks a number of that.
"""

import torch
from torch import Tensor

from engine.kernels.checksum import STEP, mix, signed
from engine.kernels.draws import NONE, RECORD, Draws, Record, Sampled, mask_bytes

# Logits are held within ±BOUND, and NaN counts as the least. So no penalty or temperature can overflow.
BOUND = 1e30
FORBIDDEN = -1e33  # below anything that a penalty makes of -BOUND
LEAST = -9999.0  # log-probability. JSON has no minus infinity, and no NaN
BELOW_ONE = 1 - 2**-24
FIRST_CANDIDATES = 256


def sample(logits: Tensor, draws: Draws) -> Sampled:
    out = Sampled(torch.zeros(draws.result_shape, dtype=torch.int32, device=logits.device))
    for packed, tokens, logprobs in zip(draws.records, out.tokens, out.logprobs, strict=True):
        draw = Record(*RECORD.unpack(packed))
        raw = logits[draw.row]
        bounded = raw.nan_to_num(-BOUND).clamp_(-BOUND, BOUND)
        if (token := draw.given) == NONE:
            token = _choose(steered(bounded, draw, draws.tables) if draw.steered else bounded, draw)
        tokens[0] = token
        if draw.top != NONE:
            tokens[1 : 1 + draw.top] = _likeliest(bounded, draw.top)
            wanted = raw.log_softmax(0)[tokens[: 1 + draw.top]]
            logprobs[: 1 + draw.top] = wanted.nan_to_num(LEAST).clamp(min=LEAST)
    return out


def steered(logits: Tensor, draw: Record, tables: bytearray) -> Tensor:
    def table(dtype: torch.dtype, at: int, count: int) -> Tensor:
        return torch.frombuffer(tables, dtype=dtype, offset=4 * at, count=count).to(logits.device)

    logits = logits.clone()
    if draw.edits:
        keys, penalty = table(torch.int32, draw.edits_at, draw.edits), draw.repetition_penalty
        values = logits[keys >> 1]
        values = torch.where(
            keys & 1 == 0, values, torch.where(values > 0, values / penalty, values * penalty)
        )
        logits[keys >> 1] = values + table(torch.float32, draw.edits_at + draw.edits, draw.edits)
    if draw.mask_at != NONE:
        mask = table(torch.uint8, draw.mask_at, mask_bytes(len(logits)))
        bits = mask[:, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        logits.masked_fill_(bits.flatten()[: len(logits)] == 0, FORBIDDEN)
    return logits


def kept(logits: Tensor, draw: Record) -> tuple[Tensor, Tensor]:
    """The tokens that pass top-k, then top-p, then min-p, and their weights. Equal logits pass together."""
    weights = (logits - logits.max()).div_(draw.temperature).exp_()
    if not (draw.top_k or draw.top_p < 1 or draw.min_p):
        return torch.arange(len(logits), device=logits.device), weights
    passing = weights >= draw.min_p
    if draw.top_k:
        passing &= (within := logits >= logits.topk(draw.top_k).values[-1])
        weights *= within
    if draw.top_p < 1:
        passing &= logits >= _end_of_nucleus(logits, weights, draw.top_p)
    tokens = passing.nonzero()[:, 0]
    return tokens, weights[tokens]


def waits(draw: Record, tokens: Tensor) -> Tensor:
    first, place = mix(torch.tensor(signed((draw.seed + STEP) % 2**64))), draw.choice << 32 | draw.position
    start = int(mix(first + signed(place * STEP % 2**64)))
    bits = (mix(tokens.add(1).mul_(signed(STEP)).add_(start)) >> 33).bitwise_and_(2**31 - 1)
    uniform = bits.float().add_(0.5).mul_(2**-31).clamp_(max=BELOW_ONE)
    # Short waits decide a race, so they are the ones that get float32's precision near zero.
    return uniform.neg_().log1p_().neg_()


def _choose(logits: Tensor, draw: Record) -> int:
    if not draw.temperature:
        return _first_largest(logits)
    tokens, weights = kept(logits, draw)
    return int(tokens[_first_largest(weights / waits(draw, tokens))])


def _first_largest(values: Tensor) -> int:
    # numpy's argmax is vectorised, and torch's on a CPU is not.
    return int(values.numpy().argmax() if values.is_cpu else values.argmax())


def _end_of_nucleus(logits: Tensor, weights: Tensor, top_p: float) -> Tensor:
    """Sorting a whole vocabulary is slow, so this looks at more candidates only when it must."""
    width, budget = FIRST_CANDIDATES, top_p * weights.sum(dtype=torch.float64)
    while True:
        best, tokens = logits.topk(min(width, len(logits)))
        count = 1 + int((weights[tokens].cumsum(0, dtype=torch.float64) < budget).sum())
        if count <= width:
            return best[min(count, len(best)) - 1]
        width *= 16


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """Of equal logits, the lower token comes first."""
    tokens = (logits >= logits.topk(max(1, count)).values[-1]).nonzero()[:, 0]
    return tokens[logits[tokens].sort(descending=True, stable=True).indices[:count]]
