"""What to sample from a step's logits, and the result. Each is packed, so that one copy moves it."""

import struct
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

RECORD = struct.Struct("<Q2i4i4f4i")
NONE = -1


class Record(NamedTuple):
    """One draw, as RECORD packs it. cpu/csrc/sampling.c and triton/sampling.py read the same words."""

    seed: int
    position: int
    choice: int
    row: int  # of the logits
    given: int  # a token to score instead of sampling one, or NONE
    top: int  # how many alternatives to score, or NONE for no scores at all
    top_k: int  # less than the vocabulary, and 0 for no limit
    temperature: float  # 0 for the likeliest token
    top_p: float
    min_p: float
    repetition_penalty: float
    steered: int  # whether it has edits or a mask
    edits: int
    edits_at: int  # in words from the start of the tables, as is the next
    mask_at: int  # or NONE


class Steer(NamedTuple):
    """A record's last fields."""

    repetition_penalty: float = 1.0
    steered: int = False
    edits: int = 0
    edits_at: int = 0
    mask_at: int = NONE


class Draws:
    """Records, and the tables of 32-bit words that they point into.

    An edit has a key, which is twice its token plus one if the repetition penalty applies, and an amount to
    add after that. No token has two. A mask has a bit for each token that is allowed, the lowest bit first.
    """

    def __init__(self) -> None:
        self.records: list[bytes] = []
        self.top = 0  # the most of any record
        self.tables = bytearray()  # empty unless some record is steered
        self._masks: dict[bytes, int] = {}

    def steer(self, penalty: float, keys: "array[int]", amounts: "array[float]", mask: bytes | None) -> Steer:
        """Adds to the tables. Equal masks are stored once."""
        edits_at = len(self.tables) // 4
        self.tables += keys
        self.tables += amounts
        if mask is None:
            return Steer(penalty, bool(keys), len(keys), edits_at)
        if mask not in self._masks:
            self._masks[mask] = len(self.tables) // 4
            self.tables += mask
        return Steer(penalty, True, len(keys), edits_at, self._masks[mask])

    def packed(self) -> bytearray:
        return bytearray().join([*self.records, self.tables])

    @property
    def result_shape(self) -> tuple[int, int, int]:
        return len(self.records), 2, 1 + self.top


@dataclass(slots=True)
class Sampled:
    """Each draw's token and then its alternatives, with their log-probabilities."""

    words: Tensor  # int32, of `Draws.result_shape`. What a draw has not asked for is zero

    @property
    def tokens(self) -> Tensor:
        return self.words[:, 0]

    @property
    def logprobs(self) -> Tensor:
        return self.words[:, 1].view(torch.float32)


def mask_bytes(vocabulary: int) -> int:
    return -(-vocabulary // 32) * 4
