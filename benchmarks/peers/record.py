"""Everything that was measured, as it is saved."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from common.errors import UserError
from kvbaton.bench.serve.results import Slo

FORMAT_VERSION = 1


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
    measurements: list[Measurement]

    def add(self, new: Measurement, rows: Sequence[str] = ()) -> None:
        """It replaces the same setup's earlier figures, row by row: even `rows` that ran and gave none."""
        replaced = {*new.figures, *(() if new.error else rows)}
        for old in self.measurements:
            if (old.server, old.setup) == (new.server, new.setup):
                old.figures = {name: value for name, value in old.figures.items() if name not in replaced}
        self.measurements = [*(each for each in self.measurements if each.figures), new]

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def resume(path: Path, conditions: Conditions) -> Record:
    try:
        record = msgspec.json.decode(path.read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError) as error:
        raise UserError(f"cannot add to {path}: {error}. Leave out --add.") from None
    if (record.version, record.conditions) != (FORMAT_VERSION, conditions):
        raise UserError(f"{path} has another format, processor, cores or goodput targets. Leave out --add.")
    return record
