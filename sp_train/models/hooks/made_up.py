"""Runs a part of the decoder on made-up tokens, in the form of a real call, with each token a document of its own."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from sp_train.batch.partition import Partition
from sp_train.layout.plan import make_plan
from sp_train.layout.ranges import Ranges
from sp_train.models.context import (
    AllTokens,
    ForwardContext,
    LocalEmbedding,
    ShardedMask,
    TileMask,
    Training,
    activate,
)

Call = tuple[tuple, dict[str, Any]]


@dataclass(frozen=True)
class PerToken:
    """Stands for an argument that has an entry for each token."""

    axis: int
    shape: tuple[int, ...]  # for one token
    dtype: torch.dtype
    device: torch.device
    holds_key_indices: bool = False  # whether it holds the keys that an indexer has chosen

    def make(self, tokens: Tensor, seed: int) -> Tensor:
        """A token's entries depend on its number and on `seed`, which is 0 for the hidden states."""
        shape, generator = self.shape[: self.axis] + self.shape[self.axis + 1 :], torch.Generator()
        values = torch.stack([torch.randn(shape, generator=generator.manual_seed(seed + t)) for t in tokens.tolist()])
        if self.holds_key_indices:  # its own, and no other
            values.fill_(-1).flatten(1)[:, 0] = torch.arange(len(tokens))
        elif self.dtype == torch.bool:
            values = torch.ones_like(values)
        elif not (self.dtype.is_floating_point or self.dtype.is_complex):  # ids, or positions
            values = (values * 100).abs() % 8
        elif not seed:  # small states, so that the residual stream hides nothing
            values /= 16
        return values.movedim(0, self.axis).to(self.device, self.dtype).contiguous()


def templates(partition: Partition, args: tuple, kwargs: dict[str, Any]) -> Call:
    """The arguments of a real call, with a `PerToken` in place of each tensor that goes by tokens."""
    args, kwargs = _visit(partial(_template, partition), (args, kwargs))
    chosen = {name: x for name, x in kwargs.items() if name.endswith("topk_indices") and isinstance(x, PerToken)}
    return args, kwargs | {name: replace(x, holds_key_indices=True) for name, x in chosen.items()}


def run_alone(context: ForwardContext, module: nn.Module, call: Call, tokens: Tensor) -> Any:
    """The module's result for the made-up tokens with these numbers, on this rank alone."""
    alone, places = Partition.undivided(1, len(tokens)), torch.arange(len(tokens))
    alone = replace(alone, unpadded=replace(alone.unpadded, cu_seqlens=torch.arange(len(tokens) + 1)))
    embedding = context.embedding if isinstance(context.embedding, LocalEmbedding) else LocalEmbedding(places[-1])
    context = ForwardContext(
        context.sharding, alone, Training(), AllTokens(), embedding, probing=True, keywords=context.keywords
    )
    plan = make_plan(Ranges(places, places + 1), alone.placement, alone.placement, alone.layout, 0, (0,))
    mask, seeds = TileMask(ShardedMask(context, plan), _attend_alone), count(0, 2**16)

    def made_up(value: Any) -> Any:
        if isinstance(value, PerToken):
            return value.make(tokens, next(seeds))
        return mask if isinstance(value, ShardedMask) else value

    args, kwargs = _visit(made_up, call)
    with activate(context):
        return module(*args, **kwargs)


def _visit(function: Callable[[Any], Any], value: Any) -> Any:
    """Every container is copied, since a layer may store its keys in one for later layers."""
    if type(value) in (tuple, list):
        return type(value)(_visit(function, item) for item in value)
    if isinstance(value, MutableMapping):
        return type(value)({key: _visit(function, item) for key, item in value.items()})  # type: ignore[call-arg]
    return function(value)


def _template(partition: Partition, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return None if isinstance(value, Cache) else value
    (batch, tokens), shape, own = partition.unpadded.shape, value.shape, len(partition.rows)
    for axis in range(1, value.ndim):
        if shape[axis - 1 : axis + 1] in ((1, own), (1, tokens), (batch, tokens)):
            return PerToken(axis, (*shape[: axis - 1], 1, 1, *shape[axis + 1 :]), value.dtype, value.device)
    if value.ndim == 4 and shape[::2] == (1, own):  # an earlier layer's keys or values
        return PerToken(2, (1, shape[1], 1, shape[3]), value.dtype, value.device)
    return value


def _attend_alone(attend: Callable[..., Tensor], operands: Sequence[Tensor]) -> Tensor:
    """A token that sees only itself gets its value. Here its query and its key show too."""
    return attend(*operands) + torch.stack([x.flatten(1).mean(1) for x in operands]).sum(0)[:, None, None]
