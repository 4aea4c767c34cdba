"""Attention that scales each query by its column, as Llama 4's does. It counts them by `torch.arange`."""

from typing import Any

import torch
from torch import Tensor, nn

from sp_train.models.context import Decoding, ForwardContext
from sp_train.models.hooks.rebinding import names_used, rebound, replace_forward


def hook_temperature(decoder: nn.Module) -> None:
    for module in decoder.modules():
        if getattr(module, "attn_temperature_tuning", False) and "arange" in names_used(module):
            replace_forward(module, _attend)


def _attend(module: nn.Module, context: ForwardContext, *args: Any, **kwargs: Any) -> Any:
    if isinstance(context.mode, Decoding):  # the cache tells it the column
        return type(module).forward(module, *args, **kwargs)
    return rebound(module, {"torch": _CountingOwnColumns(context)})(*args, **kwargs)


class _CountingOwnColumns:
    """`torch`, but for `arange`, which gives the column of each of this rank's tokens in its row or its document."""

    def __init__(self, context: ForwardContext) -> None:
        self._partition = context.partition

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def arange(self, tokens: int, device: torch.device) -> Tensor:
        return self._partition.own_columns.on(device)
