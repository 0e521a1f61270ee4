"""The CUDA kernel set: cuBLAS for plain matrix products, and Triton for all else."""

import math
import os

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.kernels.batch import Batch
from engine.kernels.checksum import as_words
from engine.kernels.draws import Draws, Sampled
from engine.kernels.triton import attention, checksum, rowwise, sampling
from engine.kernels.triton.products import Products

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.10 would stop fusing multiply and add

MAX_PARTITIONS = 32
BUSY_PROGRAMS = 528  # four for each of an H100's multiprocessors
ROW_BLOCK = 1024


class TritonKernels(Products):
    """Nothing here reads a tensor's contents on the host, so a CUDA graph can capture it all."""

    name = "triton"

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = residual.shape
        out, block = torch.empty_like(residual), next_power_of_2(width)
        rowwise.add_norm[(rows,)](
            residual if x is None else x, residual, weight, out, epsilon,
            ADD=x is not None, WIDTH=width, BLOCK=block, num_warps=min(16, max(1, block // 512)),
        )  # fmt: skip
        return out

    def norm_heads(self, x: Tensor, weight: Tensor, epsilon: float) -> None:
        heads, dim = weight.shape
        block_heads = cdiv(ROW_BLOCK, next_power_of_2(dim))
        rowwise.norm_heads[len(x), cdiv(heads, block_heads)](
            x, weight, epsilon, WIDTH=x.shape[1], HEADS=heads, DIM=dim,
            BLOCK_HEADS=block_heads, BLOCK_DIM=next_power_of_2(dim),
        )  # fmt: skip

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        out = gate_up.new_empty(rows, width)
        rowwise.silu_mul[rows, cdiv(width, ROW_BLOCK)](gate_up, out, WIDTH=width, BLOCK=ROW_BLOCK)
        return out

    def attention(
        self, qkv: Tensor, rotation: Tensor, pool: Tensor, layer: int, batch: Batch, scale: float, window: int
    ) -> Tensor:
        _, kv_heads, _, planes, page_size, width = pool.shape
        tokens, heads = qkv.shape[0], qkv.shape[1] // width - planes * kv_heads
        group, cache, tail = heads // kv_heads, pool[:, :, layer], 0 if planes == 2 else rotation.shape[1]
        dim, block_dim = width - tail, max(16, next_power_of_2(width - tail))
        shape = {
            "GROUP": group,
            "KV_HEADS": kv_heads,
            "DIM": dim,
            "TAIL": tail,
            "PAGE_SIZE": page_size,
            "HEAD_STRIDE": pool.stride(1),
            "BLOCK_DIM": block_dim,
        }
        block_group, block_half = next_power_of_2(group), next_power_of_2(rotation.shape[1] // 2)
        attention.rotate_and_cache[tokens, kv_heads](
            qkv, cache, rotation, batch.slots, **shape,
            BLOCK_GROUP=block_group, BLOCK_HALF=block_half, num_warps=cdiv(block_group * block_half, 1024),
        )  # fmt: skip

        out = qkv.new_empty(tokens, heads * dim)
        tables = batch.starts, batch.lengths, batch.table_starts, batch.table
        scale *= math.log2(math.e)
        # Blocks shrink with wider rows, to stay within 99 KiB of shared memory: the least of any recent GPU.
        narrow = qkv.itemsize == 2 and block_dim <= 128
        most_rows = 128 if narrow else 32 if qkv.itemsize * block_dim <= 1024 else 16
        shape |= {
            "WINDOW": window,
            "BLOCK_KEYS": 64 if narrow else 32 if qkv.itemsize == 2 else 16,
            "BLOCK_TAIL": max(16, next_power_of_2(tail)),
            "num_stages": 2,
        }
        if singles := 0 if self._deterministic else batch.singles:
            block_rows = min(most_rows, max(16, block_group))
            blocks = cdiv(group, block_rows)
            # A few sequences would leave most of the GPU idle, so each context is cut up among programs.
            partitions = min(MAX_PARTITIONS, cdiv(BUSY_PROGRAMS, singles * kv_heads * blocks))
            parts = qkv.new_empty(singles * heads, partitions, dim, dtype=torch.float32)
            log_totals = parts.new_empty(singles * heads, partitions)
            attention.attend[partitions * blocks, kv_heads, singles](
                qkv, cache, parts, log_totals, *tables, 0, partitions, scale,
                **shape, PARTITIONED=True, BLOCK_ROWS=block_rows, num_warps=4 if block_dim <= 128 else 8,
            )  # fmt: skip
            attention.merge[(singles * heads,)](
                parts, log_totals, out, partitions,
                DIM=dim, BLOCK_PARTITIONS=MAX_PARTITIONS, BLOCK_DIM=block_dim,
            )  # fmt: skip
        if chunks := batch.lengths.shape[0] - singles:
            attention.attend[cdiv(batch.longest * group, most_rows), kv_heads, chunks](
                qkv, cache, out, out, *tables, singles, 1, scale,
                **shape, PARTITIONED=False, BLOCK_ROWS=most_rows, num_warps=8,
            )  # fmt: skip
        return out

    def checksum(self, pool: Tensor, pages: Tensor, first_head: int) -> Tensor:
        words = as_words(pool)
        _, heads, layers, count = words.shape
        parts = pages.new_empty(len(pages), heads, layers)
        checksum.checksum_layers[len(pages), heads * layers](
            words, pages.contiguous(), parts, first_head,
            HEADS=heads, LAYERS=layers, WORDS=count, BLOCK=min(ROW_BLOCK, next_power_of_2(count)),
        )  # fmt: skip
        return parts.sum(2)

    def sample(self, logits: Tensor, draws: Draws) -> Sampled:
        return sampling.sample(logits, draws)
