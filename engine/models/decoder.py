"""The one decoder. Its config picks each layer's parts, and they are written against `Kernels`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface import Kernels
from engine.models.checkpoint.loader import WeightLoader
from engine.models.checkpoint.tensors import EMBEDDING, HEAD
from engine.models.checkpoint.weights import Weights
from engine.models.config import ModelConfig
from engine.models.layers import rope
from engine.models.layers.attention import GroupedAttention, LatentAttention
from engine.models.layers.kv_scales import KVScales
from engine.models.layers.mlp import Mixture, Mlp
from engine.parallel.group import ALONE, Group


class Layer(NamedTuple):
    attention_norm: Tensor
    attention: GroupedAttention | LatentAttention
    mlp_norm: Tensor
    mlp: Mlp | Mixture


def _layer(loader: WeightLoader, index: int, scales: KVScales | None) -> Layer:
    prefix, latent, experts = f"model.layers.{index}", loader.config.latent, loader.config.experts_in(index)
    attention = loader, f"{prefix}.self_attn", index, scales
    return Layer(
        loader.vector(f"{prefix}.input_layernorm.weight"),
        LatentAttention(*attention, latent) if latent else GroupedAttention(*attention),
        loader.vector(f"{prefix}.post_attention_layernorm.weight"),
        Mixture(loader, f"{prefix}.{experts.module}", experts) if experts else Mlp(loader, f"{prefix}.mlp"),
    )


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels[Any],
        dtype: torch.dtype,
        device: torch.device,
        group: Group = ALONE,
        kv_scales: list[KVScales] | None = None,
    ) -> None:
        """An FP8 pool needs `kv_scales`, one for each layer."""
        self.config, self.kernels, self.dtype, self.device = config, kernels, dtype, device
        self.group, loader = group, WeightLoader(config, weights, kernels, dtype, device, group.shard)
        # The largest tensors come first, while there is most room for their copies.
        self._embedding = kernels.pack(loader.matrix(EMBEDDING))
        self._head = kernels.pack(loader.matrix(HEAD)) if HEAD in weights.shapes else self._embedding
        self._layers = [
            _layer(loader, index, kv_scales[index] if kv_scales else None)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = loader.vector("model.norm.weight")
        self._rope = rope.frequencies(config).to(device), rope.magnitude(config)

    def forward(self, batch: Batch, pool: Tensor, wanted: Tensor | None = None) -> Tensor:
        """Writes the batch's KV into the pool, and returns the final hidden states: all, or those rows'."""
        kernels, group, epsilon = self.kernels, self.group, self.config.rms_norm_eps
        rotation = rope.rotation(batch.positions, *self._rope)
        residual = group.embed(
            batch.tokens, self.config.vocab_size, lambda ids: kernels.embed(ids, self._embedding, self.dtype)
        )
        x = None
        for depth, (attention_norm, attention, mlp_norm, mlp) in enumerate(self._layers, 1):
            x = kernels.add_norm(x, residual, attention_norm, epsilon)
            x = group.sum(attention(x, rotation, pool, batch))
            if wanted is not None and depth == len(self._layers):  # no KV depends on the rest
                x, residual = x[wanted], residual[wanted]
                if not len(wanted):
                    return x
            x = group.sum(mlp(kernels.add_norm(x, residual, mlp_norm, epsilon)))
        return kernels.add_norm(x, residual, self._norm, epsilon)

    def logits(self, hidden: Tensor) -> Tensor:
        ours = self.kernels.linear(hidden, self._head, torch.float32)
        if self.config.logit_scale != 1:
            ours *= self.config.logit_scale
        return self.group.join_columns(ours, self.config.vocab_size)
