"""The two kinds of attention. Each rank attends with its share of the heads."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.latent import LatentForm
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


class GroupedAttention:
    def __init__(self, loader: WeightLoader, prefix: str, cache: LayerCache) -> None:
        config, shard = loader.config, loader.group.shard
        self._kernels, self._epsilon = loader.kernels, config.rms_norm_eps
        self._cache, self._scale = cache, config.head_dim**-0.5
        self._qkv = loader.projection(prefix, "q_proj", "k_proj", "v_proj")
        self._out = loader.projection(prefix, "o_proj")
        heads = config.num_attention_heads // shard.size
        kv_heads = max(1, config.num_key_value_heads // shard.size)
        self._norms = self._factors = None
        if config.qk_norm:
            query, key = (loader.vector(f"{prefix}.{kind}_norm.weight") for kind in "qk")
            self._norms = torch.stack([query] * heads + [key] * kv_heads)
        if cache.scales:
            # Keys and values are divided by their scales on their way to the cache. Queries and results are
            # multiplied by them, which undoes that, so no kernel needs to know of scales.
            ours = shard.kv_heads(config.num_key_value_heads)
            planes = [plane[ours] for plane in cache.scales if plane is not None]
            queries, results = (plane.repeat_interleave(heads // kv_heads, 0) for plane in planes)
            before = torch.cat([queries, *(1 / plane for plane in planes)])
            self._factors = before.flatten().to(loader.device), results.flatten().to(loader.device)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        qkv, (place, window, _) = self._qkv.forward(x), self._cache
        if self._norms is not None:
            self._kernels.norm_heads(qkv, self._norms, self._epsilon)
        if self._factors:
            qkv.mul_(self._factors[0])
        out = self._kernels.attention(
            qkv, context.rotation, context.pool, *context.batch.for_layer(place), self._scale, window
        )
        return context.group.sum(self._out.forward(out.mul_(self._factors[1]) if self._factors else out))


class LatentAttention:
    """Keys and values are linear in one small latent, so only that is cached."""

    def __init__(self, loader: WeightLoader, prefix: str, cache: LayerCache, latent: Latent) -> None:
        kernels, tail, device = loader.kernels, loader.config.head_dim, loader.device
        rank, plain, narrow = latent.kv_lora_rank, latent.qk_nope_head_dim, latent.q_lora_rank
        self._kernels, self._place, self._narrow = kernels, cache.place, narrow
        self._form = LatentForm(
            loader.vector(f"{prefix}.kv_a_layernorm.weight"),
            LATENT_EPSILON,
            (plain + tail) ** -0.5 * rope.latent_sharpening(loader.config),
            cache.scales.keys[0].to(device) if cache.scales else None,
        )
        pairing = rope.pairing(tail, interleaved=latent.rope_interleave).to(device)

        def paired(outputs: int, width: int) -> Tensor:
            """An order of rows that pairs the tail of each `width` of them as the kernels do."""
            rows = torch.arange(outputs, device=device).view(-1, width)
            return torch.cat([rows[:, :-tail], rows[:, -tail:][:, pairing]], 1).flatten()

        # One product makes the key and, where queries take two steps, their first.
        names = [f"{prefix}.q_a_proj"] * bool(narrow) + [f"{prefix}.kv_a_proj_with_mqa"]
        rows = paired(narrow + rank + tail, narrow + rank + tail)
        joined = Matrix.joined([loader.matrix(f"{name}.weight") for name in names], loader.dtype)
        biases = [loader.vector(f"{name}.bias") for name in names if loader.config.qkv_bias]
        self._first = Projection(
            kernels, kernels.pack(joined.at(rows)), torch.cat(biases)[rows] if biases else None
        )
        self._query_norm = loader.vector(f"{prefix}.q_a_layernorm.weight") if narrow else None
        query = loader.matrix(f"{prefix}.{'q_b_proj' if narrow else 'q_proj'}.weight")
        self._query = Projection(kernels, kernels.pack(query.at(paired(len(query.values), plain + tail))))
        self._out = loader.projection(prefix, "o_proj")

        heads = loader.matrix(f"{prefix}.kv_b_proj.weight").dense(loader.dtype)
        keys, values = heads.view(-1, plain + latent.v_head_dim, rank).split([plain, latent.v_head_dim], 1)
        absorb = keys.new_zeros(len(keys), rank + tail, plain + tail)
        absorb[:, :rank, :plain], absorb[:, rank:, plain:] = keys.mT, torch.eye(tail, device=device)
        self._matrices = kernels.pack(Matrix(absorb)), kernels.pack(Matrix(values.contiguous()))

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        first = self._first.forward(x)
        if self._query_norm is not None:
            x = self._kernels.add_norm(None, first[:, : self._narrow], self._query_norm, LATENT_EPSILON)
        out = self._kernels.latent_attention(
            self._query.forward(x), first[:, self._narrow :], *self._matrices,
            context.rotation, context.pool, *context.batch.for_layer(self._place), self._form,
        )  # fmt: skip
        return context.group.sum(self._out.forward(out))
