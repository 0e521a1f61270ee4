"""How many drafts each stream verifies: those that give the step the most tokens a second."""

from typing import NamedTuple, Self

from common.costs import Costs, DraftCosts
from decode.speculation.drafter import Guess
from engine.scheduler.step import UNDRAFTED

# Shares of a plain step, until they are measured. They are low, so that drafts are tried.
# A draft costs no more than a stream, and in a large batch that is the smaller.
FIRST_DRAFT_SHARE, FIRST_PASS_SHARE = 1 / 16, 1 / 8


class Prices(NamedTuple):
    streams: int
    plain: float  # seconds for the step without drafts
    verify: float
    draft: float
    draft_pass: float

    @classmethod
    def of(cls, costs: Costs, drafting: DraftCosts, streams: int, context: int) -> Self:
        plain = costs.of_streams(streams, context) or 1e-3
        draft = drafting.draft or min(plain * FIRST_DRAFT_SHARE, costs.stream or plain / streams / 2)
        return cls(streams, plain, drafting.verify, draft, drafting.draft_pass or plain * FIRST_PASS_SHARE)

    @property
    def least_chance(self) -> float:
        """A draft that is less likely would slow any step down."""
        return self.draft * self.streams / self.plain


def best_lengths(guesses: list[Guess], prices: Prices, longest_step: float) -> list[int]:
    """The likeliest drafts come first, so a stream's are always taken from its front."""
    offers = sorted(
        (-chance, depth, stream)
        for stream, guess in enumerate(guesses)
        for depth, chance in enumerate(guess.chances, 1)
    )
    tokens, seconds, passes = float(prices.streams), prices.plain + prices.verify, 0
    best_rate, taken = prices.streams / prices.plain, 0
    for count, (against, depth, stream) in enumerate(offers, 1):
        tokens, seconds = tokens - against, seconds + prices.draft
        if depth > passes and guesses[stream].tokens[0] == UNDRAFTED:
            passes, seconds = depth, seconds + prices.draft_pass
        if seconds > longest_step:
            break
        if tokens / seconds > best_rate:
            best_rate, taken = tokens / seconds, count
    lengths = [0] * len(guesses)
    for _, depth, stream in offers[:taken]:
        lengths[stream] = depth
    return lengths
