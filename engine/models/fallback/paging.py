"""The attention that a module of transformers calls: it caches keys and values in the pool."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from engine.kernels.batch import Batch
from engine.kernels.interface import Kernels
from engine.kernels.softmax import Softmax
from engine.models.config import ModelConfig
from engine.models.survey.plug import SINKS, Unserved


class PagedAttention:
    """For one pass. The module's nth call of attention is the pool's nth layer."""

    def __init__(self, config: ModelConfig, kernels: Kernels[Any], batch: Batch, pool: Tensor) -> None:
        self._config, self._kernels, self._batch, self._pool = config, kernels, batch, pool
        self._calls = 0

    def __call__(
        self, _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **options: Any
    ) -> Tensor:
        """Each is [token][head][1][dim]. The survey has read the other arguments."""
        config, width, rows = self._config, value.shape[3], len(self._batch.tokens)
        if width < config.head_dim:
            value = functional.pad(value, (0, config.head_dim - width))
        qkv = torch.cat([query, key, value], 1).to(self._pool.dtype)
        heads = config.num_attention_heads + 2 * config.num_key_value_heads
        # The kernels take addresses, and would not notice.
        if qkv.shape != (rows, heads, 1, config.head_dim) or self._calls == config.num_hidden_layers:
            raise Unserved("its use of attention changes from one step to another")
        out = self.attend(qkv.flatten(1).contiguous(), self._calls, self._calls, options.get(SINKS))
        self._calls += 1
        return out.view(rows, 1, -1, config.head_dim)[..., :width].to(query.dtype).contiguous()

    def attend(self, qkv: Tensor, layer: int, place: int, sinks: Tensor | None) -> Tensor:
        """With no rotation, since the module has applied its own positions."""
        assert self._config.fallback
        asked, window = self._config.fallback.layers[layer], self._config.windows[layer]
        softmax = Softmax(cap=asked.cap, sinks=None if sinks is None else sinks.float().contiguous())
        return self._kernels.attention(
            qkv, None, self._pool, *self._batch.for_layer(place), asked.scale, window, softmax
        )

    def finish(self) -> None:
        if self._calls != self._config.num_hidden_layers:
            raise Unserved("it skips the attention of some layers")
