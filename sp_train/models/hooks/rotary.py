"""Length-dependent rotary scaling goes by the highest position, so each rank adds the whole batch's to its own."""

from typing import Any

import torch
from torch import Tensor, nn

from sp_train.models.context import LocalEmbedding, active_context


def hook_rotary(decoder: nn.Module) -> None:
    for module in decoder.modules():
        kinds = getattr(module, "rope_type", "")  # one, or one for each type of layer
        kinds = [kinds] if isinstance(kinds, str) else kinds.values()
        if any("dynamic" in kind or kind == "longrope" for kind in kinds):
            module.register_forward_pre_hook(_add_last_position, with_kwargs=True)
            module.register_forward_hook(_drop_last_position)


def _last_position() -> Tensor | None:
    context = active_context()
    return context.embedding.last_position if context and isinstance(context.embedding, LocalEmbedding) else None


def _add_last_position(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    if (last := _last_position()) is None:
        return None

    def extended(positions: Tensor) -> Tensor:
        return torch.cat([positions, last.to(positions).expand(*positions.shape[:-1], 1)], -1)

    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": extended(kwargs["position_ids"])}
    return (args[0], extended(args[1]), *args[2:]), kwargs


def _drop_last_position(module: nn.Module, args: tuple, tables: Tensor | tuple[Tensor, ...]) -> object:
    if _last_position() is None:
        return None
    return tables[..., :-1, :] if isinstance(tables, Tensor) else tuple(table[..., :-1, :] for table in tables)
