"""How the Triton GEMM may be cut up. Each tile is compiled at start for each shape, so they are few."""

import math
from typing import NamedTuple

from torch import Tensor
from triton import cdiv

from engine.kernels.choices import row_bucket
from engine.kernels.matrix import NIBBLES, Matrix
from engine.kernels.triton.card import Card

FULL_ENOUGH = 0.8  # of the multiprocessors. Beyond that a split's sums would cost more than it gains
MOST_SPLITS = 16
LEAST_STEPS = 2  # of a split
SPARE_SHARED_BYTES = 16 << 10  # for scales, and for inputs that are rounded in the tile


class Tile(NamedTuple):
    rows: int
    outputs: int  # at least 64, or Hopper's fast instructions do not apply
    warps: int
    stages: int
    rounds: bool = False  # its own inputs, where it can. That saves a launch, but every block repeats it
    splits: bool = True  # the inputs among several programs, where the card would be partly idle

    @property
    def name(self) -> str:
        return f"triton {self.rows}x{self.outputs}{'' if self.splits else ' unsplit'}"

    def step(self, weight: Matrix) -> int:
        """How many inputs it takes at a time: a cache line of each row of weights, or one group."""
        if _is_coded(weight):
            return 64 if self.outputs > 64 or self.rows > 32 else 128
        widened = weight.values.itemsize == 1 and not weight.rounds_inputs
        step = 64 if widened and self.outputs > 64 else 128 // weight.values.itemsize
        least = 32 if weight.rounds_inputs else 16  # that tensor cores take
        return math.gcd(step, weight.group) if weight.group % least == 0 else 32

    def span(self, weight: Matrix) -> int:
        """See codes.py. 0 for a matrix that the GEMM multiplies as it is stored."""
        return math.gcd(self.step(weight), weight.group) if _is_coded(weight) else 0

    def rounds_for(self, weight: Matrix) -> bool:
        return self.rounds and self.step(weight) == weight.input_group

    def has_one_scale(self, weight: Matrix) -> bool:
        """See the kernel's ONE_SCALE."""
        within_a_block = (
            weight.group and weight.group % self.step(weight) == weight.height % self.outputs == 0
        )
        return bool(within_a_block) and weight.rounds_inputs and not self.rounds

    def fitting_stages(self, x: Tensor, weight: Matrix, card: Card) -> int:
        step = self.step(weight)
        each = step * (self.rows * x.itemsize + self.outputs * weight.values.itemsize)
        useful = cdiv(weight.width, step) + 1  # more would only keep other programs off the card
        in_registers = card.capability < (9, 0)  # older cards keep the current stage there
        return min(self.stages, useful, (card.shared_bytes - SPARE_SHARED_BYTES) // each + in_registers)

    def split_count(self, programs: int, weight: Matrix, card: Card) -> int:
        """Up to two programs for each multiprocessor."""
        if not self.splits or programs >= FULL_ENOUGH * card.multiprocessors:
            return 1
        most = min(MOST_SPLITS, weight.width // (LEAST_STEPS * self.step(weight)))
        return max(1, min(most, 2 * card.multiprocessors // programs))


def _is_coded(weight: Matrix) -> bool:
    return weight.values.dtype == NIBBLES or weight.zeros is not None or weight.order is not None


_FIXED, _FLOAT32 = Tile(64, 64, 4, 3, splits=False), Tile(64, 64, 8, 3)
_THIN, _THIN_WIDE = Tile(16, 64, 4, 5, rounds=True), Tile(16, 128, 4, 4, rounds=True)
_SMALL, _SQUARE = Tile(32, 64, 4, 5, rounds=True), Tile(64, 64, 4, 4, rounds=True)
_WIDE, _LARGE = Tile(64, 128, 8, 4), Tile(128, 128, 8, 4)
_BY_ROWS = {
    4: (_THIN, _THIN_WIDE),
    16: (_THIN, _THIN_WIDE),
    32: (_SMALL, _WIDE),
    64: (_SQUARE, _WIDE),
    128: (_WIDE, _SQUARE),
    256: (_WIDE, _LARGE),
    1024: (_LARGE, _WIDE),
}


def tiles_for(rows: int, x: Tensor, weights: tuple[Matrix, ...], *, routed: bool, fixed: bool) -> list[Tile]:
    """For that many rows to a matrix, the likelier first. `fixed` gives a sum one order in any batch."""
    if 4 in (x.itemsize, *(weight.values.itemsize for weight in weights)):
        return [_FLOAT32._replace(splits=False) if fixed else _THIN if rows <= 32 else _FLOAT32]
    if fixed:
        return [_FIXED]
    # A scale for each row and each output of the largest tile would not fit in the registers.
    crowded = any(each.rounds_inputs and each.group and not _LARGE.has_one_scale(each) for each in weights)
    tiles = [tile for tile in _BY_ROWS[min(row_bucket(rows), 1024)] if not (crowded and tile is _LARGE)]
    # Nor would a split's sums beside the places of gathered rows, and so many experts' rows fill a card.
    return [tile._replace(splits=False) if routed and tile is _LARGE else tile for tile in tiles]
