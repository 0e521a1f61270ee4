"""The two kinds of attention. Each rank attends with its share of the heads."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.matrix import Matrix
from engine.models.checkpoint.loader import Projection, WeightLoader
from engine.models.config import Latent
from engine.models.layers import rope
from engine.models.layers.context import ForwardContext
from engine.models.layers.kv_scales import KVScales

LATENT_EPSILON = 1e-6  # DeepSeek's inner norms do not follow rms_norm_eps


class LayerCache(NamedTuple):
    place: int  # among the pool's layers
    window: int  # the most keys that a query sees, or 0
    scales: KVScales | None


class CachedAttention:
    """One layer's call of the attention kernel.

    With KV scales, keys and values are divided by them on their way to the cache. Queries and results are
    multiplied by them, which undoes that, so no kernel needs to know of scales.
    """

    def __init__(self, loader: WeightLoader, cache: LayerCache, scale: float) -> None:
        config, (self._layer, self._window, scales) = loader.config, cache
        self._kernels, self._scale = loader.kernels, scale
        self._factors = None
        if scales:
            ours = loader.group.shard.kv_heads(config.num_key_value_heads)
            planes = [plane[ours] for plane in scales if plane is not None]
            sharers = config.num_attention_heads // loader.group.shard.size // len(planes[0])
            values = planes[0][:, : config.latent.kv_lora_rank] if config.latent else planes[1]
            before = torch.cat([planes[0].repeat_interleave(sharers, 0), *(1 / plane for plane in planes)])
            after = values.repeat_interleave(sharers, 0)
            self._factors = before.flatten().to(loader.device), after.flatten().to(loader.device)

    def forward(self, qkv: Tensor, context: ForwardContext) -> Tensor:
        if self._factors:
            qkv.mul_(self._factors[0])
        out = self._kernels.attention(
            qkv, context.rotation, context.pool, self._layer, context.batch, self._scale, self._window
        )
        return out.mul_(self._factors[1]) if self._factors else out


class GroupedAttention:
    def __init__(self, loader: WeightLoader, prefix: str, cache: LayerCache) -> None:
        config, ranks = loader.config, loader.group.shard.size
        self._kernels, self._epsilon = loader.kernels, config.rms_norm_eps
        self._attend = CachedAttention(loader, cache, config.head_dim**-0.5)
        self._qkv = loader.projection(prefix, "q_proj", "k_proj", "v_proj")
        self._out = loader.projection(prefix, "o_proj")
        self._norms = None
        if config.qk_norm:
            query, key = (loader.vector(f"{prefix}.{kind}_norm.weight") for kind in "qk")
            heads, kv_heads = config.num_attention_heads // ranks, max(1, config.num_key_value_heads // ranks)
            self._norms = torch.stack([query] * heads + [key] * kv_heads)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        qkv = self._qkv.forward(x)
        if self._norms is not None:
            self._kernels.norm_heads(qkv, self._norms, self._epsilon)
        return context.group.sum(self._out.forward(self._attend.forward(qkv, context)))


class LatentAttention:
    """Keys and values are linear in one small latent, so they are never made.

    Each head's key matrix is absorbed into its query, and its value matrix is applied after attending.
    """

    def __init__(self, loader: WeightLoader, prefix: str, cache: LayerCache, latent: Latent) -> None:
        kernels, rotated = loader.kernels, loader.config.head_dim
        rank, plain = latent.kv_lora_rank, latent.qk_nope_head_dim
        softmax_scale = (plain + rotated) ** -0.5 * rope.latent_sharpening(loader.config)
        self._kernels, self._attend = kernels, CachedAttention(loader, cache, softmax_scale)
        self._narrow_query = None
        if latent.q_lora_rank:
            norm = loader.vector(f"{prefix}.q_a_layernorm.weight")
            self._narrow_query = loader.projection(prefix, "q_a_proj"), norm[None]
        self._query = loader.projection(prefix, "q_b_proj" if latent.q_lora_rank else "q_proj")
        self._out = loader.projection(prefix, "o_proj")

        pairing = rope.pairing(rotated, interleaved=latent.rope_interleave).to(loader.device)
        rows = torch.cat([torch.arange(rank).to(pairing), rank + pairing])
        name = f"{prefix}.kv_a_proj_with_mqa"
        bias = loader.vector(f"{name}.bias")[rows] if loader.config.qkv_bias else None
        self._key = Projection(kernels, kernels.pack(loader.matrix(f"{name}.weight").at(rows)), bias)
        self._key_norm = loader.vector(f"{prefix}.kv_a_layernorm.weight")[None]

        heads = loader.matrix(f"{prefix}.kv_b_proj.weight").dense(loader.dtype)
        keys, values = heads.view(-1, plain + latent.v_head_dim, rank).split([plain, latent.v_head_dim], 1)
        absorb = keys.new_zeros(len(keys), rank + rotated, plain + rotated)
        absorb[:, :rank, :plain] = keys.mT
        # The rotated end passes through.
        absorb[:, torch.arange(rank, rank + rotated).to(pairing), plain + pairing] = 1
        self._absorb = Projection(kernels, kernels.pack(Matrix(absorb)))
        self._values = Projection(kernels, kernels.pack(Matrix(values.contiguous())))

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        key = self._key.forward(x)
        self._kernels.norm_heads(key, self._key_norm, LATENT_EPSILON)
        if self._narrow_query:
            project, norm = self._narrow_query
            x = project.forward(x)
            self._kernels.norm_heads(x, norm, LATENT_EPSILON)
        heads = torch.cat([self._absorb.forward(self._query.forward(x)), key], 1)
        values = self._values.forward(self._attend.forward(heads, context))
        return context.group.sum(self._out.forward(values))
