"""Asks the drafter for each stream's guess, and keeps the drafts that are worth their time."""

import math
from collections.abc import Collection

from decode.speculation.drafter import Drafter, Guess
from decode.speculation.forced import ForcedDrafter
from decode.speculation.lengths import Prices, best_lengths
from decode.speculation.model import ModelDrafter
from decode.speculation.ngram import NgramDrafter
from engine.scheduler.lifecycle import Lifecycle
from engine.scheduler.role import Drafts, Ready
from engine.scheduler.sequence import Sequence

HOPELESS = 0.95  # if a draft must be likelier than this to pay, the drafter is not even asked
NO_GUESS = Guess([], [])


class Speculator:
    def __init__(self, life: Lifecycle) -> None:
        self._life, self._settings = life, life.info.speculation
        self._drafter: Drafter = NgramDrafter() if self._settings.algorithm == "ngram" else ModelDrafter()
        self._grammars = ForcedDrafter()
        self._forced: set[Sequence] = set()  # those whose last guess was their grammar's

    def drafts(self, step: Collection[Sequence], ready: Ready) -> Drafts:
        if not self._settings.most:
            return {}
        life, self._forced = self._life, set()
        if self._settings.exact:
            streams = [each for each in step if each.is_streaming]
            return {each: tokens for each in streams if (tokens := self._guess(each, 0, ready).tokens)}
        prices = Prices.of(life.costs, life.draft_costs, len(step), sum(each.length for each in step))
        # A prompt gets all the time that the streams' pauses leave.
        if (least := prices.least_chance) > HOPELESS or any(each.pending > 1 for each in step):
            return {}
        guesses = {
            each: guess
            for each in step
            if each.is_streaming and (guess := self._guess(each, least, ready)).tokens
        }
        if not guesses:
            return {}
        pace = life.balancers.pace
        lengths = best_lengths(list(guesses.values()), prices, pace.pause if pace else math.inf)
        return {
            each: guess.tokens[:length]
            for (each, guess), length in zip(guesses.items(), lengths, strict=True)
            if length
        }

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        counters = self._life.roster.counters
        counters.tokens_drafted += drafted
        counters.tokens_accepted += accepted
        (self._grammars if sequence in self._forced else self._drafter).verified(sequence, drafted, accepted)

    def _guess(self, sequence: Sequence, least_chance: float, ready: Ready) -> Guess:
        most = min(self._settings.most, sequence.job.max_tokens - len(sequence.output) - 1)
        can_guess = not self._drafter.needs_model or ready(sequence)
        guess = self._drafter.guess(sequence, most, least_chance) if can_guess else NO_GUESS
        if sequence.job.grammar:
            forced = self._grammars.guess(sequence, most, least_chance)
            if sum(forced.chances) > sum(guess.chances):
                self._forced.add(sequence)
                return forced
        return guess
