"""What a drafter is, and how it learns how far to trust its guesses."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from engine.scheduler.sequence import Sequence

PRIOR_WEIGHT = 1.5  # in outcomes of each kind


class Guess(NamedTuple):
    tokens: list[int]  # UNDRAFTED where the draft model will make them
    chances: list[float]  # that each is accepted, and so all those before it too


class Drafter(ABC):
    needs_model = False

    @abstractmethod
    def guess(self, sequence: Sequence, most: int, least_chance: float) -> Guess:
        """What may follow a stream's newest token. It may keep what it learns in `sequence.guessing`."""

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:  # noqa: B027
        """Of its last guess."""


def chances_at(odds: float, most: int, least_chance: float) -> list[float]:
    """Of drafts that each have those odds, once the ones before are accepted."""
    return [each for depth in range(most) if (each := (odds / (1 + odds)) ** (depth + 1)) >= least_chance]


class Calibration:
    """Corrects odds by how often recent guesses were right, against how often their odds said."""

    __slots__ = ("_right", "_right_expected", "_wrong", "_wrong_expected")

    def __init__(self) -> None:
        self._right = self._right_expected = self._wrong = self._wrong_expected = 0.0

    def factor(self) -> float:
        right = (self._right + PRIOR_WEIGHT) / (self._right_expected + PRIOR_WEIGHT)
        return right * (self._wrong_expected + PRIOR_WEIGHT) / (self._wrong + PRIOR_WEIGHT)

    def observe(self, odds: float, right: int, wrong: int) -> None:
        """Of guesses that had those odds before correction."""
        expected = (right + wrong) * odds / (1 + odds)
        self._right += right
        self._right_expected += expected
        self._wrong += wrong
        self._wrong_expected += right + wrong - expected

    def fade(self, share: float) -> None:
        self._right *= share
        self._right_expected *= share
        self._wrong *= share
        self._wrong_expected *= share
