"""Everything that was measured, as it is saved."""

from pathlib import Path

import msgspec
from msgspec import Struct

from benchmarks.peers.limits import Limits, Work
from common.errors import UserError
from kvbaton.bench.serve.results import Slo

FORMAT_VERSION = 2


class Conditions(Struct):
    model: str
    processor: str
    cores: list[int]
    slo: Slo


class Measurement(Struct):
    server: str
    version: str
    setup: str
    date: str
    figures: dict[str, float]
    error: str | None = None


class Record(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    conditions: Conditions
    runs: int = 1  # that its figures come from
    limits: Limits | None = None
    work: Work | None = None
    measurements: list[Measurement]

    def add(self, run: list[Measurement]) -> None:
        """A run's figures replace the same server's earlier ones, whichever setup those came from."""
        for old in self.measurements:
            replaced = {name for new in run if new.server == old.server for name in new.figures}
            replaced |= {"goodput_at_most"} if "goodput" in replaced else set()
            old.figures = {name: value for name, value in old.figures.items() if name not in replaced}
        kept = [each for each in self.measurements if each.figures]
        self.runs, self.measurements = self.runs + 1 if kept else 1, [*kept, *run]

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def resume(path: Path, conditions: Conditions) -> Record:
    try:
        record = msgspec.json.decode(path.read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError) as error:
        raise UserError(f"cannot add to {path}: {error}. Leave out --add.") from None
    if record.version == 1:  # it has no limits, and each of its goodput searches ran to the end
        record.version = FORMAT_VERSION
        for figures in (each.figures for each in record.measurements if "goodput" in each.figures):
            figures["goodput_at_most"] = figures["goodput"]
    if (record.version, record.conditions) != (FORMAT_VERSION, conditions):
        raise UserError(f"{path} has another format, model, processor, cores or SLOs. Leave out --add.")
    return record
