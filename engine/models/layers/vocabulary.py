"""The embedding and the output head. Each rank has a run of the tokens."""

import torch
from torch import Tensor

from engine.models.checkpoint.loader import WeightLoader


class TokenMatrix:
    """A row for each token, so one object can be both where a model ties them."""

    def __init__(self, loader: WeightLoader, name: str) -> None:
        self._kernels, self._group, self._dtype = loader.kernels, loader.group, loader.dtype
        self._tokens = min(loader.config.vocab_size, loader.weights.shapes[name][0])
        self._weight = loader.kernels.pack(loader.matrix(name))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._group.embed(
            tokens, self._tokens, lambda ids: self._kernels.embed(ids, self._weight, self._dtype)
        )

    def logits(self, hidden: Tensor, scale: float) -> Tensor:
        ours = self._kernels.linear(hidden, self._weight, torch.float32)
        if scale != 1:
            ours *= scale
        return self._group.join_columns(ours, self._tokens)
