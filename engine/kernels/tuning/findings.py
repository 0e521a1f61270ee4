"""What the tuner has learned about a kernel set's candidates."""

import math
from dataclasses import dataclass, field

from engine.kernels.tuning.store import Times

FATAL = "it left the device unusable at an earlier start"


@dataclass
class Findings:
    """Of one rank, or of all together."""

    times: Times
    offered: dict[str, list[str]] = field(default_factory=dict)  # each decision's candidates
    dropped: dict[tuple[str, str], str] = field(default_factory=dict)  # why, by decision and candidate
    used: set[tuple[str, str]] = field(default_factory=set)  # what each call of the last round settled on
    broken: dict[str, str] = field(default_factory=dict)  # why, for each operation that nothing does right
    timed: int = 0  # candidates, at this start

    def offer(self, decision: str, candidates: list[str]) -> None:
        self.offered[decision] = [
            name for name in self.offered.get(decision, candidates) if name in candidates
        ]
        for name in candidates:
            if self.times.get(decision, {}).get(name, 0) is None:
                self.dropped[decision, name] = FATAL

    def ranked(self, decision: str) -> list[str]:
        """The fastest first, and then those that have no time yet."""
        times = self.times.get(decision, {})
        left = (name for name in self.offered[decision] if (decision, name) not in self.dropped)
        return sorted(left, key=lambda name: times.get(name) or math.inf)

    @property
    def choices(self) -> dict[str, str]:
        return dict(sorted(self.used))

    @classmethod
    def joined(cls, ranks: list["Findings"]) -> "Findings":
        """A candidate must be right on every rank, and takes as long as it does on the slowest."""
        joint = cls({}, timed=max(rank.timed for rank in ranks))
        for rank in ranks:
            joint.dropped |= rank.dropped
            joint.broken |= rank.broken
            joint.used |= rank.used
            for decision, times in rank.times.items():
                known = joint.times.setdefault(decision, {})
                for name, time in times.items():
                    other = known.get(name, 0.0)
                    known[name] = None if time is None or other is None else max(time, other)
            for decision, candidates in rank.offered.items():
                joint.offer(decision, candidates)
        return joint
