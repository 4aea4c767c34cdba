"""Tiled layers whose experts are divided among the ranks.

Each call of such experts is an all-to-all, so every rank of the job must make equally many, in forward, recomputation
and backward. A layer's pass ends at the experts, as it does at attention. They are then called once, so that FSDP
gathers their weights once, and inside that call they run by a number of tiles that the ranks have agreed on.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from sp_train.comm.collectives import gather_integers
from sp_train.comm.groups import Group
from sp_train.compat.layers import is_divided_experts
from sp_train.compat.patching import surrounded
from sp_train.memory.tiles import even_tiles, tiled_many
from sp_train.models.context import AcrossTokens
from sp_train.models.hooks.tiling import tokens_in_a_tile
from sp_train.models.sharding import Sharding


def divided_experts(module: nn.Module) -> list[nn.Module]:
    return list(filter(is_divided_experts, module.modules()))


def agree_on_tiles(sharding: Sharding, wanted: bool, own_tokens: float) -> int:
    """The most tiles that any rank needs, if one has `wanted` them and all can run them. Otherwise 0."""
    job = sharding.group if sharding.group.count == 1 else Group.of(dist.group.WORLD)  # type: ignore[arg-type]
    tiles = math.ceil(own_tokens / tokens_in_a_tile(sharding, own_tokens, sharding.device)) or 1
    able = all(map(sharding.may_tile, sharding.parts.layers))
    wants, ables, counts = zip(*gather_integers([wanted, able, tiles], job), strict=True)
    return max(counts) if any(wants) and all(ables) else 0


def end_pass_at_experts(
    experts: nn.Module,
    tiles: int,
    across_tokens: AcrossTokens,
    call: Callable[..., Tensor],
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Stands in for a call of the experts on one tile: its states, and each token's choices and their weights."""

    def on_all_tokens(*operands: Tensor) -> Tensor:
        with surrounded(experts, "forward", partial(_by_tiles, experts, tiles, list(kwargs))):
            return call(*operands)

    return across_tokens(on_all_tokens, [*args, *kwargs.values()])


def _by_tiles(
    experts: nn.Module, count: int, names: list[str], forward: Callable[..., Tensor], *given: Tensor
) -> Tensor:
    def run(tiles: Sequence[Tensor], _: slice) -> list[Tensor]:
        positional = len(tiles) - len(names)
        return [forward(*tiles[:positional], **dict(zip(names, tiles[positional:], strict=True)))]

    # An adapter's weights belong to a wrapper around the experts, so they are looked for as foreign code's are.
    return tiled_many(run, given, experts.parameters(), even_tiles(len(given[0]), count), foreign=True)[0]
