"""Attention that scales each query by its column, as Llama 4's does. It counts them on from its cache's length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from sp_train.models.context import ForwardContext
from sp_train.models.hooks.rebinding import names_used, shard_forward


def hook_temperature(decoder: nn.Module) -> None:
    """In decoding, the real cache tells the module the column."""
    for module in decoder.modules():
        if getattr(module, "attn_temperature_tuning", False) and "get_seq_length" in names_used(module):
            shard_forward(module, _attend)


def _attend(
    module: nn.Module, forward: Callable[..., Any], context: ForwardContext, /, *args: Any, **kwargs: Any
) -> Any:
    return forward(*args, **kwargs | {"cache": _OwnColumns(context, kwargs.get("cache"))})


@dataclass(frozen=True)
class _OwnColumns:
    """Stands in for the module's cache, or for its lack of one."""

    context: ForwardContext
    cache: Cache | None

    def get_seq_length(self, layer_idx: int) -> Tensor:
        """What turns each token's index on this rank into its column in its row or its document."""
        columns = self.context.partition.own_columns.on(self.context.sharding.device)
        return columns - torch.arange(len(columns), device=columns.device)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return (keys, values) if self.cache is None else self.cache.update(keys, values, *args, **kwargs)
