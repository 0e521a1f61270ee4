"""Log-probabilities, as the model gave them: before temperature, penalties and grammars."""

from torch import Tensor

from common.messages import Score

LEAST = -9999.0  # JSON has no minus infinity


def log_probabilities(logits: Tensor) -> Tensor:
    return logits.log_softmax(1).nan_to_num_(LEAST, neginf=LEAST)


def scores(logprobs: Tensor, tokens: list[int], tops: list[int]) -> list[Score]:
    """For each row, its token's, and those of its `top` likeliest."""
    own = logprobs[range(len(tokens)), tokens].tolist()
    values, ids = (each.tolist() for each in logprobs.topk(min(max(tops), logprobs.shape[1])))
    return [
        Score(own[row], list(zip(ids[row][:top], values[row][:top], strict=True)))
        for row, top in enumerate(tops)
    ]
