"""Attention that scales each query by its column, as Llama 4's does. It counts them by `torch.arange`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sp_train.batch.partition import Partition
from sp_train.models.context import ForwardContext
from sp_train.models.hooks.rebinding import names_used, shard_forward


def hook_temperature(decoder: nn.Module) -> None:
    """In decoding, the cache tells the module the column."""
    for module in decoder.modules():
        scales = getattr(module, "attn_temperature_tuning", False) and not getattr(module, "use_rope", False)
        if scales and "arange" in names_used(module):
            shard_forward(module, _attend)


def _attend(
    module: nn.Module, forward: Callable[..., Any], context: ForwardContext, /, *args: Any, **kwargs: Any
) -> Any:
    with _CountingOwnColumns(context.partition):
        return forward(*args, **kwargs)


class _CountingOwnColumns(TorchFunctionMode):
    """The first `arange` of this rank's tokens gives the column of each in its row or its document."""

    def __init__(self, partition: Partition) -> None:
        super().__init__()
        self._columns, self._counted = partition.own_columns, False

    def __torch_function__(self, function: Any, types: object, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if self._counted or function is not torch.arange or args != (len(self._columns),):
            return result
        self._counted = True
        return self._columns.on(result.device)
