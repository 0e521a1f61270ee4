"""The one decoder. Its config picks each layer's parts, and they are written against `Kernels`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface import Kernels
from engine.models import rope
from engine.models.attention import GroupedAttention, LatentAttention
from engine.models.config import ModelConfig
from engine.models.kv_scales import KVScales
from engine.models.mlp import Mixture, Mlp
from engine.models.reader import Reader
from engine.models.tensors import EMBEDDING, HEAD
from engine.models.weights import Weights
from engine.parallel.group import ALONE, Group


class Layer(NamedTuple):
    attention_norm: Tensor
    attention: GroupedAttention | LatentAttention
    mlp_norm: Tensor
    mlp: Mlp | Mixture


def _layer(reader: Reader, index: int, scales: KVScales | None) -> Layer:
    prefix, latent, experts = f"model.layers.{index}", reader.config.latent, reader.config.experts_in(index)
    attention = reader, f"{prefix}.self_attn", index, scales
    return Layer(
        reader.vector(f"{prefix}.input_layernorm.weight"),
        LatentAttention(*attention, latent) if latent else GroupedAttention(*attention),
        reader.vector(f"{prefix}.post_attention_layernorm.weight"),
        Mixture(reader, f"{prefix}.{experts.module}", experts) if experts else Mlp(reader, f"{prefix}.mlp"),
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
        self.group, reader = group, Reader(config, weights, kernels, dtype, device, group.shard)
        # The largest tensors come first, while there is most room for their copies.
        self._embedding = kernels.pack(reader.matrix(EMBEDDING))
        self._head = kernels.pack(reader.matrix(HEAD)) if HEAD in weights.shapes else self._embedding
        self._layers = [
            _layer(reader, index, kv_scales[index] if kv_scales else None)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = reader.vector("model.norm.weight")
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
