"""The candidates' times, kept on disk so that a second start need not take them again."""

import hashlib
import logging
import secrets
from typing import Literal

import msgspec

from common.host.folders import cache_folder

log = logging.getLogger(__name__)

# By decision and candidate, in seconds. None marks a candidate that left the device unusable.
Times = dict[str, dict[str, float | None]]


class Stored(msgspec.Struct):
    version: Literal[1]
    setup: str
    times: Times


class TimeStore:
    def __init__(self, setup: str) -> None:
        """`setup` names the card, and the versions of all that runs on it."""
        self._setup = setup
        self.path = cache_folder("kernels") / f"{hashlib.sha256(setup.encode()).hexdigest()[:16]}.json"

    def load(self) -> Times:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=Stored).times
        except FileNotFoundError:
            return {}
        except (OSError, msgspec.DecodeError) as error:
            log.warning("cannot read %s, so the kernels are timed again: %s", self.path, error)
            return {}

    def add(self, times: Times) -> None:
        """Other workers may have added theirs since this one loaded, and may be reading now."""
        stored = self.load()
        for decision, ours in times.items():
            stored.setdefault(decision, {}).update(ours)
        draft = self.path.with_suffix(f".{secrets.token_hex(4)}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(Stored(1, self._setup, stored))))
            draft.replace(self.path)
        except OSError as error:
            log.warning(
                "each start will time the kernels again: %s. Set XDG_CACHE_HOME to a writable folder.", error
            )
