"""Everything that was measured, as it is saved."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from common.errors import UserError

FORMAT_VERSION = 1


class Sample(Struct):
    """One request from each of a row's clients, without each answer's first token."""

    tokens: Annotated[int, Meta(gt=0)]
    seconds: Annotated[float, Meta(gt=0)]
    first_token_s: float  # of the first answer to begin
    answers: str  # a digest of their text
    copied: float  # the share of that text that is in the prompts


class Drafts(Struct):
    tokens_drafted: int = 0
    tokens_accepted: int = 0

    def __sub__(self, earlier: "Drafts") -> "Drafts":
        return Drafts(
            self.tokens_drafted - earlier.tokens_drafted, self.tokens_accepted - earlier.tokens_accepted
        )


class Series(Struct):
    """One server's samples. Those at the same place in a row's series had the same prompts and seeds."""

    server: str
    version: str
    setup: str
    samples: list[Sample] = []
    drafts: Drafts | None = None
    disturbance: float = 0.0
    error: str | None = None


class Result(Struct):
    model: str
    processor: str
    cores: list[int]
    date: str
    prompts: str  # a digest, since another Python has another language reference
    off: Series
    on: Series
    peers: list[Series]

    @property
    def series(self) -> list[Series]:
        return [self.off, self.on, *self.peers]

    @property
    def failed(self) -> bool:
        return bool(self.changed) or any(each.error for each in self.series)

    @property
    def changed(self) -> list[int]:
        """The samples in which speculation changed an answer of ours."""
        pairs = zip(self.off.samples, self.on.samples, strict=False)
        return [place for place, (off, on) in enumerate(pairs) if off.answers != on.answers]


class Record(Struct):
    version: int = FORMAT_VERSION
    rows: dict[str, Result] = {}

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


class _Header(Struct):
    version: int


def resume(path: Path) -> Record:
    try:
        stored = path.read_bytes()
        if (version := msgspec.json.decode(stored, type=_Header).version) != FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, not {FORMAT_VERSION}. Leave out --add.")
        return msgspec.json.decode(stored, type=Record)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UserError(f"cannot add to {path}: {error}. Leave out --add.") from None
