"""Where a model's tensors come from: its files, or a seed."""

import hashlib
import logging
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.nn import functional

from common.errors import UserError
from engine.kernels.matrix import FP8, LARGEST, Matrix
from engine.models import fp8
from engine.models.checkpoint import tensors
from engine.models.checkpoint.files import weight_files
from engine.models.checkpoint.stored import WIDE_TYPES, Reader, Stored, survey
from engine.models.config import ModelConfig
from engine.parallel.group import ALONE, Group

log = logging.getLogger(__name__)

PROGRESS_EVERY_S = 2.0
DIGEST_BLOCK = 32 << 20
DIGEST_READ = 256 << 10  # so that it is hashed while it is still in the cache
UNSCALED = torch.ones(1, 1, dtype=torch.float64)
MISMATCH = "Check that config.json belongs to these weights."


class SeededWeights:
    """Random weights, the same in every process that uses the same kind of device."""

    def __init__(
        self, config: ModelConfig, device: torch.device, shapes: tensors.Shapes | None = None
    ) -> None:
        self.shapes = shapes or tensors.weight_shapes(config)
        self._device, self._config = device, config

    def vector(self, name: str) -> torch.Tensor:
        shape, seed = self.shapes[name], zlib.crc32(self._config.stored_name(name).encode())
        generator = torch.Generator(self._device).manual_seed(seed)
        noise = torch.randn(shape, generator=generator, device=self._device)
        return noise.mul_(0.1).add_(1) if "norm" in name else noise.mul_(shape[-1] ** -0.5)

    def matrix(self, name: str) -> Matrix:
        matrix = Matrix(self.vector(name))
        if not self.is_fp8(name):
            return matrix
        block = self._config.fp8 and self._config.fp8.block
        return _in_blocks(matrix.values, *block) if block else matrix.quantized(FP8)

    def is_fp8(self, name: str) -> bool:
        return self._config.fp8 is not None and tensors.is_projection(name)

    def is_stored_as(self, name: str, dtype: torch.dtype) -> bool:
        return not self.is_fp8(name)

    def kv_scale(self, layer: int, kind: str) -> torch.Tensor:
        return UNSCALED

    def digest(self, group: Group = ALONE) -> str:
        return f"seeded on {self._device.type}"


def _in_blocks(wide: torch.Tensor, height: int, width: int) -> Matrix:
    [largest] = functional.max_pool2d(wide.abs()[None], (height, width), ceil_mode=True)
    scales = (largest / LARGEST[FP8]).repeat_interleave(height, 0)[: len(wide)]
    values = (wide / scales.repeat_interleave(width, 1)[:, : wide.shape[1]]).to(FP8)
    return Matrix(values, scales, width, height)


class StoredWeights:
    """The tensors that `shapes` asks for. It takes them out of `left`, which has them by stored name."""

    def __init__(
        self, paths: list[Path], config: ModelConfig, shapes: tensors.Shapes, left: dict[str, Stored]
    ) -> None:
        self.shapes, self._config, self.paths, self._digest = shapes, config, paths, ""
        self._read: set[str] = set()
        self._reader = Reader()
        self._reported = time.monotonic()
        names = {name: config.stored_name(name) for name in sorted(shapes)}
        self.stored = {name: left.pop(stored) for name, stored in names.items() if stored in left}
        self._scales = {name: found for name in self.stored if (found := self._check(name, left))}
        if missing := [stored for name, stored in names.items() if name not in self.stored]:
            raise UserError(
                f"{paths[0].parent} lacks {len(missing)} of the model's tensors, such as {missing[0]}. "
                + MISMATCH
            )

    def _check(self, name: str, left: dict[str, Stored]) -> tuple[Stored, tuple[int, int]] | None:
        """For an FP8 tensor, claims its scales, and returns them with what each one covers."""
        path, stored, shape, kind = self.stored[name]
        if shape != (implied := self.shapes[name]):
            raise UserError(
                f"{stored} in {path} has shape {shape}, but config.json implies {implied}. {MISMATCH}"
            )
        if kind in WIDE_TYPES:
            return None
        if kind != "F8_E4M3" or (layout := self._config.fp8) is None or len(shape) != 2:
            raise UserError(
                f"{stored} in {path} is {kind}. Use weights in {', '.join(WIDE_TYPES)}, "
                "or in F8_E4M3 with a quantization_config."
            )
        for key in (self._config.stored_name(name) + suffix for suffix in fp8.SCALE_SUFFIXES):
            scales = left.get(key)
            if scales and scales.type in WIDE_TYPES and (cover := fp8.covered(shape, scales.shape, layout)):
                return left.pop(key), cover
        raise UserError(
            f"{stored} in {path} is FP8, with no float scales by tensor, channel or block. {MISMATCH}"
        )

    def vector(self, name: str) -> torch.Tensor:
        """It maps the file, so only the part that is copied out of it is read."""
        self._read.add(name)
        if time.monotonic() - self._reported > PROGRESS_EVERY_S:
            self._reported = time.monotonic()
            log.info("loading weights: %d of %d tensors", len(self._read), len(self.shapes))
        return self._reader.read(self.stored[name])

    def matrix(self, name: str) -> Matrix:
        if not self.is_fp8(name):
            return Matrix(self.vector(name))
        values, (stored, (height, group)) = self.vector(name), self._scales[name]
        # Every row gets scales of its own, so that rows can be cut and joined anywhere.
        scales = self._reader.read(stored).float().reshape(-(-len(values) // height), -1)
        return Matrix(values, scales.repeat_interleave(height, 0)[: len(values)], group, height)

    def is_fp8(self, name: str) -> bool:
        return name in self._scales

    def is_stored_as(self, name: str, dtype: torch.dtype) -> bool:
        return WIDE_TYPES.get(self.stored[name].type) == dtype

    def kv_scale(self, layer: int, kind: str) -> torch.Tensor:
        return UNSCALED

    def digest(self, group: Group = ALONE) -> str:
        """Of its files. Only the first call reads them, and all ranks must make that one together."""
        self._digest = self._digest or _files_digest(self.paths, group)
        return self._digest


class Checkpoint(StoredWeights):
    """A whole model. Each tensor is used, known to be harmless, or refused by name."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        paths, shapes = weight_files(folder), tensors.weight_shapes(config)
        left = survey(paths)
        if config.tie_word_embeddings and not _settle_tie(config, left):
            shapes[tensors.HEAD] = shapes[tensors.EMBEDDING]
        super().__init__(paths, config, shapes, left)
        self.unused = left
        self._kv_scales: dict[tuple[int, str], Stored] = {}
        for name, stored in sorted(left.items()):
            uses = [use for use in tensors.kv_scale_for(name) if use[0] < config.num_hidden_layers]
            if not (uses or tensors.is_harmless(config, name)):
                raise left_over(stored)
            # Where an old kv_scale stands beside a k_scale and a v_scale, those win.
            self._kv_scales |= {use: stored for use in uses if len(uses) == 1 or use not in self._kv_scales}

    def kv_scale(self, layer: int, kind: str) -> torch.Tensor:
        """The calibrated scale of an FP8 cache's "k" or "v", or 1. In float64, as [kv head or 1][1]."""
        if (stored := self._kv_scales.get((layer, kind))) is None:
            return UNSCALED
        scale = stored.read().double().reshape(-1, 1)
        positive = (scale.isfinite() & (scale > 0)).all()
        if len(scale) not in (1, self._config.num_key_value_heads) or not positive:
            raise UserError(
                f"{stored.name} in {stored.path} is not one positive number, or one for each KV head. "
                "Calibrate the model again, or leave out --kv-cache-dtype."
            )
        return scale


Weights = StoredWeights | SeededWeights


def left_over(stored: Stored) -> UserError:
    return UserError(
        f"{stored.path.parent} has {stored.name}, but config.json implies no such tensor. {MISMATCH}"
    )


def _settle_tie(config: ModelConfig, left: dict[str, Stored]) -> bool:
    """Whether the tie holds. As in transformers, a head stored alone is the embedding too."""
    head, embedding = map(config.stored_name, (tensors.HEAD, tensors.EMBEDDING))
    if head not in left:
        return True
    if embedding not in left:
        left[embedding] = left.pop(head)
    elif left[head].type in WIDE_TYPES and left[head].equals(left[embedding]):
        del left[head]
    else:
        log.warning("config.json ties %s to the embedding, but it differs, so it is used", head)
    return head not in left


def _files_digest(paths: list[Path], group: Group) -> str:
    """Each rank hashes its share of the files' blocks. The result is the same for any number of ranks."""
    blocks = [(path, at) for path in paths for at in range(0, path.stat().st_size, DIGEST_BLOCK)]
    ours = group.shard.share(len(blocks))
    digests = torch.zeros(len(blocks), 32, dtype=torch.int32)
    with ThreadPoolExecutor(4) as threads:
        for index, digest in enumerate(threads.map(_block_digest, blocks[ours]), ours.start):
            digests[index] = torch.tensor(list(digest))
    return hashlib.sha256(group.sum(digests.to(group.device)).cpu().numpy().tobytes()).hexdigest()


def _block_digest(block: tuple[Path, int]) -> bytes:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(DIGEST_READ))
    with block[0].open("rb") as file:
        file.seek(block[1])
        for _ in range(DIGEST_BLOCK // DIGEST_READ):
            digest.update(buffer[: file.readinto(buffer)])
    return digest.digest()
