"""Which sources a receiver should be spared, since its pulls from them keep failing. No I/O."""

from dataclasses import dataclass

MAX_STRIKES = 3
FIRST_REST_S = 5.0
LONGEST_REST_S = 120.0
FORGET_S = 600.0


@dataclass(slots=True)
class _Record:
    failures: int  # in a row
    failed: float  # when, last

    @property
    def rest(self) -> float:
        if self.failures < MAX_STRIKES:
            return 0.0
        return min(FIRST_REST_S * (1 << min(self.failures - MAX_STRIKES, 16)), LONGEST_REST_S)


class Strikes:
    """After each rest the source is tried again, and one more failure doubles the rest."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def failed(self, source: str, began: float, now: float) -> None:
        """Pulls that were under way together count once, since one cut connection fails them all."""
        record = self._records.setdefault(source, _Record(0, began))
        if began >= record.failed:
            record.failures, record.failed = record.failures + 1, now

    def succeeded(self, source: str) -> None:
        self._records.pop(source, None)

    def resting(self, now: float) -> set[str]:
        self._records = {name: each for name, each in self._records.items() if now - each.failed < FORGET_S}
        return {name for name, each in self._records.items() if now < each.failed + each.rest}
