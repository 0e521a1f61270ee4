"""How much faster one server is than another, and how sure that is."""

import math
import statistics
from typing import NamedTuple

from benchmarks.speculation.record import Sample

LEAST_SAMPLES = 3
# Student's t for a 95% interval, in powers of 1 / degrees of freedom. It is within 1% from two degrees on.
T_SERIES = 1.960, 2.372, 2.823, 2.556, 1.590


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    def outcome(self, target: float) -> str:
        return "met" if self.low >= target else "open" if self.high >= target else "missed"


def rate(samples: list[Sample]) -> float:
    return sum(each.tokens for each in samples) / sum(each.seconds for each in samples)


def paired(ours: list[Sample], theirs: list[Sample]) -> Ratio:
    """The ratio of the whole rates. Its interval is a jackknife over pairs, so a drift of both cancels."""
    count, value = len(ours), rate(ours) / rate(theirs)
    without_one = [
        math.log(rate(ours[:place] + ours[place + 1 :]) / rate(theirs[:place] + theirs[place + 1 :]))
        for place in range(count)
    ]
    error = math.sqrt((count - 1) * statistics.pvariance(without_one))
    spread = math.exp(error * sum(term / (count - 1) ** power for power, term in enumerate(T_SERIES)))
    return Ratio(value, value / spread, value * spread)
