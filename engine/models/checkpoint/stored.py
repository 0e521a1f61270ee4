"""Tensors as they lie in files. They are mapped, so only what is copied out of them is read."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.errors import UserError
from engine.kernels.matrix import FP8, ROWS_AT_ONCE
from engine.models.checkpoint.files import PICKLE

MAPPED_AT_ONCE = 16 << 20
WIDE_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
TYPE_NAMES = {dtype: name for name, dtype in WIDE_TYPES.items()} | {FP8: "F8_E4M3"}  # as in safetensors


class Cut(NamedTuple):
    """One expert's share of a tensor that holds them all."""

    expert: int
    transposed: bool
    rows: slice  # after that

    def of(self, fused: Tensor) -> Tensor:
        own = fused[self.expert]
        return (own.mT if self.transposed else own)[self.rows].contiguous() if own.dim() else own


class Stored(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    type: str
    cut: Cut | None = None  # with one, `shape` is the share's

    def read(self) -> Tensor:
        return Reader().read(self)

    def equals(self, other: "Stored") -> bool:
        """In value. The parts are small, since the largest tensors of a model come here."""
        if self.shape != other.shape:
            return False
        parts = (torch.atleast_1d(each.read()).split(ROWS_AT_ONCE) for each in (self, other))
        return all(torch.equal(ours.float(), theirs.float()) for ours, theirs in zip(*parts, strict=True))


class Reader:
    """Opening a file parses its whole header. But while it is open, its pages stay mapped beside our copy."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._mapped = 0

    def read(self, stored: Stored) -> Tensor:
        if stored.path != self._path or self._mapped > MAPPED_AT_ONCE:
            self._path, self._tensor, self._mapped = stored.path, _open(stored.path), 0
        tensor = self._tensor(stored.name)
        tensor = stored.cut.of(tensor) if stored.cut else tensor
        self._mapped += tensor.nbytes
        return tensor


def survey(paths: list[Path]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for each in (each for path in paths for each in _survey(path)):
        if (first := found.setdefault(each.name, each)) is not each and not first.equals(each):
            raise UserError(f"{each.name} differs in {first.path} and {each.path}. Download them again.")
    return found


def _survey(path: Path) -> list[Stored]:
    if path.name == PICKLE:
        return [
            Stored(path, name, tuple(one.shape), TYPE_NAMES.get(one.dtype, str(one.dtype)))
            for name, one in _unpickle(path).items()
        ]
    try:
        with safe_open(path, "pt") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return [
                Stored(path, name, tuple(one.get_shape()), one.get_dtype()) for name, one in parts.items()
            ]
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path}: {error}. Download it again.") from None


def _open(path: Path) -> Callable[[str], Tensor]:
    if path.name == PICKLE:
        tensors = _unpickle(path)
        return lambda name: tensors[name].detach().contiguous()
    return safe_open(path, "pt").get_tensor


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        found = torch.load(path, "cpu", weights_only=True, mmap=True)  # so no code in it runs
    except Exception:  # a damaged pickle may raise anything, and torch's advice is to run its code
        found = None
    if not isinstance(found, dict) or not all(
        isinstance(name, str) and isinstance(each, Tensor) for name, each in found.items()
    ):
        raise UserError(
            f"cannot read {path}: it must hold only named tensors, as torch.save writes them. "
            "Download it again, or convert it to safetensors."
        )
    return found
