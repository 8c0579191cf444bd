"""Wraps a transformers language model so that its KV cache is explicit inputs and outputs."""

import inspect
import os
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, PreTrainedModel

from steadygraph._export import export

__all__ = ["CachedLanguageModel"]


class CachedLanguageModel(nn.Module):
    """A causal language model whose layers all attend to the whole past, with no padding.

    The inputs are `input_ids` [batch, seq], then `past.N.key` and `past.N.value`
    [batch, heads, past, dim] for each layer. The outputs are `logits` [batch, seq, vocabulary],
    then `present.N.key` and `present.N.value` [batch, heads, past + seq, dim].
    With `last_only`, `logits` is [batch, vocabulary], for the last position.

    To keep the cache in a session, load the file with `state={"past.*": "present.*"}` and a
    capacity, such as `capacity={"past": 1024}`.
    """

    def __init__(self, model: PreTrainedModel, last_only: bool = False) -> None:
        super().__init__()
        self.model = model
        self._last_only = last_only
        # Transformers renamed this argument, and older versions swallow the new name in silence.
        renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"
        config = model.config
        self._layers: int = config.num_hidden_layers
        self._heads: int = getattr(config, "num_key_value_heads", config.num_attention_heads)
        self._dim: int = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self.output_names = ["logits", *self._cache_names("present")]
        self.dynamic_axes = {"input_ids": {0: "batch", 1: "seq"}} | {
            name: {0: "batch", 2: "past"} for name in self._cache_names("past")
        }

    def forward(self, input_ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache: Any = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        options = {self._cache_argument: cache, "logits_to_keep": int(self._last_only)}
        logits = self.model(input_ids, use_cache=True, **options).logits
        present = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        return logits[:, -1] if self._last_only else logits, *present

    def example(self, batch: int = 2, seq: int = 3, past: int = 4) -> dict[str, torch.Tensor]:
        """Random inputs, by name and in order."""
        ids = torch.randint(self.model.config.vocab_size, (batch, seq))
        shape = (batch, self._heads, past, self._dim)
        return {"input_ids": ids} | {name: torch.randn(shape) for name in self._cache_names("past")}

    def export(self, path: str | os.PathLike[str]) -> None:
        """Calls `steadygraph.export` with this model's names and axes."""
        example = self.example()
        args = tuple(example.values())
        export(self, args, path, list(example), self.output_names, dynamic_axes=self.dynamic_axes)

    def _cache_names(self, stem: str) -> list[str]:
        return [f"{stem}.{n}.{part}" for n in range(self._layers) for part in ("key", "value")]
