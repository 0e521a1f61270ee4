"""Drafts the text that a stream's grammar forces."""

from weakref import WeakKeyDictionary

from decode.speculation.drafter import Calibration, Drafter, Guess, chances_at
from engine.scheduler.sequence import Sequence

FIRST_ODDS = 9.0  # that the model cuts that text into the same tokens
FADING = 0.97  # with each guess


class ForcedDrafter(Drafter):
    def __init__(self) -> None:
        self._streams = WeakKeyDictionary[Sequence, Calibration]()  # `guessing` is the other drafter's

    def guess(self, sequence: Sequence, most: int, least_chance: float) -> Guess:
        history = sequence.history
        if not (history and history.grammar and history.steering):
            return Guess([], [])
        own = self._streams.setdefault(sequence, Calibration())
        own.fade(FADING)
        chances = chances_at(FIRST_ODDS * own.factor(), most, least_chance)
        tokens = history.steering.forced(len(chances))
        return Guess(tokens, chances[: len(tokens)])

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._streams[sequence].observe(FIRST_ODDS, accepted, accepted < drafted)
