"""The one decoder. Its config picks each layer's parts, and they are written against `Kernels`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.models.checkpoint.loader import WeightLoader
from engine.models.checkpoint.tensors import EMBEDDING, HEAD
from engine.models.layers import rope
from engine.models.layers.attention import GroupedAttention, LatentAttention, LayerCache
from engine.models.layers.context import ForwardContext
from engine.models.layers.kv_scales import KVScales
from engine.models.layers.mlp import Mixture, Mlp
from engine.models.layers.vocabulary import TokenMatrix


class Layer:
    def __init__(self, loader: WeightLoader, index: int, cache: LayerCache) -> None:
        prefix, latent = f"model.layers.{index}", loader.config.latent
        parts, experts = (loader, f"{prefix}.self_attn", cache), loader.config.experts_in(index)
        self.attention_norm = loader.vector(f"{prefix}.input_layernorm.weight")
        self.attention = LatentAttention(*parts, latent) if latent else GroupedAttention(*parts, index)
        self.mlp_norm = loader.vector(f"{prefix}.post_attention_layernorm.weight")
        self.mlp = Mixture(loader, f"{prefix}.mlp", experts) if experts else Mlp(loader, f"{prefix}.mlp")
        self.output_norms = [
            loader.vector(f"{prefix}.{part}_output_norm.weight")
            for part in ("attention", "mlp")
            if loader.config.output_norms
        ]


class Decoder:
    def __init__(
        self, loader: WeightLoader, kv_scales: list[KVScales] | None = None, layers: Sequence[int] = ()
    ) -> None:
        """An FP8 pool needs `kv_scales`, one for each layer. With `layers`, it has only those."""
        config, kernels = loader.config, loader.kernels
        self.config, self.kernels, self.group = config, kernels, loader.group
        self.dtype, self.device = loader.dtype, loader.device
        # The largest tensors come first, while there is most room for their copies.
        self.embedding = TokenMatrix(loader, EMBEDDING)
        self.output = TokenMatrix(loader, HEAD) if HEAD in loader.weights.shapes else self.embedding
        self._layers = []
        for place, index in enumerate(layers or range(config.num_hidden_layers)):
            window = config.windows[index] if config.windows else 0
            cache = LayerCache(place, window, kv_scales[index] if kv_scales else None)
            self._layers.append(Layer(loader, index, cache))
        self._norm = loader.vector("model.norm.weight")
        self._rope = rope.Rope(loader)
        # Rounded to the dtype, as it was in training.
        self._embedding_scale = torch.tensor(config.embedding_scale, dtype=self.dtype).item()

    def forward(
        self,
        batch: Batch,
        pool: Tensor,
        wanted: Tensor | None = None,
        tap: Callable[[int, Tensor], None] | None = None,
    ) -> Tensor:
        """Writes the batch's KV into the pool, and returns the final hidden states: all, or those rows'.

        `tap` is shown the residual after each number of layers, from none to all. It must copy what it keeps.
        """
        kernels, group, form = self.kernels, self.group, (self.config.rms_norm_eps, self.config.norm_offset)
        context = ForwardContext(batch, self._rope.at(batch.positions), pool, group)
        residual = self.embedding.embed(batch.tokens)
        if self._embedding_scale != 1:
            residual *= self._embedding_scale
        x = None
        for depth, layer in enumerate(self._layers):
            x = kernels.add_norm(x, residual, layer.attention_norm, *form)
            if tap:
                tap(depth, residual)
            x = layer.attention.forward(x, context)
            if wanted is not None and layer is self._layers[-1]:  # no KV depends on the rest
                x, residual = x[wanted], residual[wanted]
                if not len(wanted):
                    return x
            if layer.output_norms:
                x = kernels.add_norm(None, x, layer.output_norms[0], *form)
            x = layer.mlp.forward(kernels.add_norm(x, residual, layer.mlp_norm, *form), context)
            if layer.output_norms:
                x = kernels.add_norm(None, x, layer.output_norms[1], *form)
        x = kernels.add_norm(x, residual, self._norm, *form)
        if tap:
            tap(len(self._layers), residual)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.output.logits(hidden, self.config.logit_scale), self.config.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
