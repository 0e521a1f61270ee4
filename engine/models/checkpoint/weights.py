"""Where a model's tensors come from: safetensors files, or a seed."""

import hashlib
import logging
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open

from common.errors import UserError
from common.hub import read_json
from engine.kernels.matrix import FP8, ROWS_AT_ONCE, Matrix
from engine.models import fp8
from engine.models.checkpoint.tensors import (
    EMBEDDING,
    HEAD,
    Shapes,
    is_harmless,
    is_projection,
    kv_scale_for,
    weight_shapes,
)
from engine.models.config import ModelConfig
from engine.parallel.group import ALONE, Group

log = logging.getLogger(__name__)

PROGRESS_EVERY_S = 2.0
DIGEST_BLOCK = 32 << 20
WIDE_TYPES = ("F32", "F16", "BF16")
UNSCALED = torch.ones(1, 1, dtype=torch.float64)
MISMATCH = "Check that config.json belongs to these weights."


class Weights(Protocol):
    """Tensors come whole, but may map a file: only the part that is copied out of them is read."""

    shapes: Shapes

    def vector(self, name: str) -> torch.Tensor: ...

    def matrix(self, name: str) -> Matrix: ...

    def is_fp8(self, name: str) -> bool: ...

    def kv_scale(self, layer: int, kind: str) -> torch.Tensor:
        """The calibrated scale of an FP8 cache's "k" or "v", or 1. In float64, as [kv head or 1][1]."""

    def digest(self, group: Group = ALONE) -> str:
        """Equal only for equal weights, whatever the group's size."""


class SeededWeights:
    """Random weights, the same in every process that uses the same kind of device."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self.shapes = weight_shapes(config)
        self._device, self._fp8 = device, config.fp8

    def vector(self, name: str) -> torch.Tensor:
        shape = self.shapes[name]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=self._device)
        return noise.mul_(0.1).add_(1) if "norm" in name else noise.mul_(shape[-1] ** -0.5)

    def matrix(self, name: str) -> Matrix:
        matrix = Matrix(self.vector(name))
        return matrix.quantized(FP8) if self.is_fp8(name) else matrix

    def is_fp8(self, name: str) -> bool:
        return self._fp8 is not None and is_projection(name)

    def kv_scale(self, layer: int, kind: str) -> torch.Tensor:
        return UNSCALED

    def digest(self, group: Group = ALONE) -> str:
        return f"seeded on {self._device.type}"


class Stored(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    type: str

    def read(self) -> torch.Tensor:
        # Opened for each tensor, so that the file's pages do not stay mapped beside our copy.
        with safe_open(self.path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(self.name)
        return tensor

    def equals(self, other: "Stored") -> bool:
        """In value. The parts are small, since the largest tensors of a model come here."""
        if self.shape != other.shape:
            return False
        parts = (torch.atleast_1d(each.read()).split(ROWS_AT_ONCE) for each in (self, other))
        return all(torch.equal(ours.float(), theirs.float()) for ours, theirs in zip(*parts, strict=True))


class Checkpoint:
    """One safetensors file or several. Each tensor is used, known to be harmless, or refused by name."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.shapes = weight_shapes(config)
        self._paths = _weight_files(folder)
        self._stored, self._kv_heads = _survey_all(self._paths), config.num_key_value_heads
        if config.tie_word_embeddings and HEAD in self._stored:
            self._settle_tie()
        self._scales: dict[str, tuple[str, tuple[int, int]]] = {}  # each one's name, and what it covers
        self._read: set[str] = set()
        self._reported = time.monotonic()
        for name in sorted(self.shapes.keys() & self._stored.keys()):
            self._check(name, config)
        if missing := sorted(self.shapes.keys() - self._stored.keys()):
            raise UserError(
                f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}. {MISMATCH}"
            )
        others = self._stored.keys() - self.shapes.keys() - {name for name, _ in self._scales.values()}
        self._kv_scales: dict[tuple[int, str], Stored] = {}
        for name in sorted(others):
            uses = [use for use in kv_scale_for(name) if use[0] < config.num_hidden_layers]
            if not (uses or is_harmless(config, name)):
                raise UserError(f"{folder} has {name}, but config.json implies no such tensor. {MISMATCH}")
            # Where an old kv_scale stands beside a k_scale and a v_scale, those win.
            self._kv_scales |= {
                use: self._stored[name] for use in uses if len(uses) == 1 or use not in self._kv_scales
            }

    def _settle_tie(self) -> None:
        """As transformers does: a head stored alone is the embedding too, and one that differs is used."""
        head, embedding = self._stored[HEAD], self._stored.get(EMBEDDING)
        if embedding is None:
            self._stored[EMBEDDING] = self._stored.pop(HEAD)
        elif head.type in WIDE_TYPES and head.equals(embedding):
            del self._stored[HEAD]
        else:
            log.warning("config.json ties %s to the embedding, but it differs, so it is used", HEAD)
            self.shapes[HEAD] = self.shapes[EMBEDDING]

    def _check(self, name: str, config: ModelConfig) -> None:
        path, _, shape, kind = self._stored[name]
        if shape != self.shapes[name]:
            raise UserError(
                f"{name} in {path} has shape {shape}, but config.json implies {self.shapes[name]}. {MISMATCH}"
            )
        if kind in WIDE_TYPES:
            return
        if kind != "F8_E4M3" or config.fp8 is None or len(shape) != 2:
            raise UserError(
                f"{name} in {path} is {kind}. Use weights in {', '.join(WIDE_TYPES)}, "
                "or in F8_E4M3 with a quantization_config."
            )
        for scale in (name + suffix for suffix in fp8.SCALE_SUFFIXES):
            stored = self._stored.get(scale)
            if (
                stored
                and stored.type in WIDE_TYPES
                and (cover := fp8.covered(shape, stored.shape, config.fp8))
            ):
                self._scales[name] = scale, cover
                return
        raise UserError(
            f"{name} in {path} is FP8, with no float scales by tensor, channel or block. {MISMATCH}"
        )

    def vector(self, name: str) -> torch.Tensor:
        self._read.add(name)
        if time.monotonic() - self._reported > PROGRESS_EVERY_S:
            self._reported = time.monotonic()
            log.info("loading weights: %d of %d tensors", len(self._read), len(self.shapes))
        return self._stored[name].read()

    def matrix(self, name: str) -> Matrix:
        if not self.is_fp8(name):
            return Matrix(self.vector(name))
        values, (scale, (height, group)) = self.vector(name), self._scales[name]
        # Every row gets scales of its own, so that rows can be cut and joined anywhere.
        scales = self._stored[scale].read().float().reshape(-(-len(values) // height), -1)
        return Matrix(values, scales.repeat_interleave(height, 0)[: len(values)], group)

    def is_fp8(self, name: str) -> bool:
        return name in self._scales

    def kv_scale(self, layer: int, kind: str) -> torch.Tensor:
        if (stored := self._kv_scales.get((layer, kind))) is None:
            return UNSCALED
        scale = stored.read().double().reshape(-1, 1)
        if len(scale) not in (1, self._kv_heads) or not (scale.isfinite() & (scale > 0)).all():
            raise UserError(
                f"{stored.name} in {stored.path} is not one positive number, or one for each KV head. "
                "Calibrate the model again, or leave out --kv-cache-dtype."
            )
        return scale

    def digest(self, group: Group = ALONE) -> str:
        """Each rank hashes its share of the files' blocks."""
        blocks = [(path, at) for path in self._paths for at in range(0, path.stat().st_size, DIGEST_BLOCK)]
        ours = group.shard.share(len(blocks))
        digests = torch.zeros(len(blocks), 32, dtype=torch.int32)
        with ThreadPoolExecutor(4) as threads:
            for index, digest in enumerate(threads.map(_block_digest, blocks[ours]), ours.start):
                digests[index] = torch.tensor(list(digest))
        return hashlib.sha256(group.sum(digests.to(group.device)).cpu().numpy().tobytes()).hexdigest()


def _survey_all(paths: list[Path]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for each in (each for path in paths for each in _survey(path)):
        if (first := found.setdefault(each.name, each)) is not each and not first.equals(each):
            raise UserError(f"{each.name} differs in {first.path} and {each.path}. Download them again.")
    return found


def _survey(path: Path) -> list[Stored]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return [
                Stored(path, name, tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()
            ]
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path}: {error}. Download it again.") from None


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (single := folder / "model.safetensors").exists():
        return [single]
    if isinstance(homes := read_json(index).get("weight_map"), dict):
        return [folder / name for name in sorted(set(map(str, homes.values())))]
    raise UserError(
        f"{folder} has neither model.safetensors nor a {index.name} that lists its shards. "
        "Convert the weights to safetensors, or use --load-format dummy for random ones."
    )


def _block_digest(block: tuple[Path, int]) -> bytes:
    with block[0].open("rb") as file:
        file.seek(block[1])
        return hashlib.sha256(file.read(DIGEST_BLOCK)).digest()
