"""The drafter of a worker that has a draft model. The runner makes the tokens, so this only foresees them."""

from decode.speculation.drafter import Calibration, Drafter, Guess, chances_at
from engine.scheduler.sequence import Sequence
from engine.scheduler.step import UNDRAFTED

FIRST_ODDS = 2.5  # that a draft is accepted, once those before it are
# With each guess. So one that has gone badly is tried again, seldom if it has for all streams.
STREAM_FADING, WORKER_FADING = 0.97, 0.998


class ModelDrafter(Drafter):
    needs_model = True

    def __init__(self) -> None:
        self._all_streams = Calibration()

    def guess(self, sequence: Sequence, most: int, least_chance: float) -> Guess:
        own = sequence.guessing = sequence.guessing or Calibration()
        own.fade(STREAM_FADING)
        self._all_streams.fade(WORKER_FADING)
        chances = chances_at(FIRST_ODDS * self._all_streams.factor() * own.factor(), most, least_chance)
        return Guess([UNDRAFTED] * len(chances), chances)

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        sequence.guessing.observe(FIRST_ODDS * self._all_streams.factor(), accepted, accepted < drafted)
        self._all_streams.observe(FIRST_ODDS, accepted, accepted < drafted)
