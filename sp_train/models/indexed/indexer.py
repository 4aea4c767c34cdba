"""Runs a model's own indexer by tiles of this rank's queries, against all ranks' keys. Nothing is tokens by tokens.

The indexer calls one function to *prepare* its keys, by dropping padding and pooling, and scores every query against
what that returns. A first call is stopped there, to gather the keys. Each later one gets a tile of queries, and is
handed the prepared keys that they may see.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_compression_mask

from sp_train.batch.partition import Partition
from sp_train.comm.collectives import all_gather
from sp_train.memory.tiles import tile_tokens
from sp_train.models.context import ForwardContext, ShardedMask
from sp_train.models.hooks.rebinding import names_used, own_forward, rebound

PREPARE = frozenset({"prepare_indexer_keys", "prepare_compression_groups"})
USUAL_HEADS = 64  # of an indexer that does not say; it only sizes the tiles


class _Gathered(Exception):
    """Ends the indexer's first call."""


class _Keys:
    """All ranks' keys, prepared by the model's own function as for one row of packed documents."""

    def __init__(self, prepare: Callable[..., Any], context: ForwardContext) -> None:
        self._prepare, self._context = prepare, context

    def gather(self, states: Tensor, mask: object, **options: Any) -> NoReturn:
        partition, config = self._context.partition, self._context.sharding.parts.decoder.config
        tokens, self.pooled = len(partition.unpadded), options.get("group_size", 1)
        own = states[0, : len(partition.own)]
        whole = partition.in_order.take(all_gather(own, partition.placement.counts, partition.group))
        packing = {"group_size": self.pooled, "cu_seq_lens_q": partition.unpadded.cu_seqlens}
        counts = create_compression_mask(config, torch.empty(1, tokens, 0), None, **packing)
        on_device = counts.to(whole.device, non_blocking=True)
        # Each token's slot, counted from 1. A document begins a pool of its own.
        self._slots, self._slots_on_device = counts[-tokens:], on_device[-tokens:]
        self._prepared = self._prepare(whole[None], on_device, **options)
        raise _Gathered

    def between(self, start: int, end: int) -> tuple[Any, Tensor]:
        """What `prepare` would return for the tokens from `start`, where a document begins, and the mask for them."""
        before = int(self._slots[start]) - 1
        pools = slice(before // self.pooled, math.ceil(int(self._slots[end - 1]) / self.pooled))
        mask = nn.functional.pad(self._slots_on_device[start:end] - before, (1, 0))[None]
        if isinstance(self._prepared, Tensor):
            return self._prepared[:, pools], mask
        return (self._prepared[0][:, pools], *self._prepared[1:]), mask


@torch.no_grad()
def choose_keys(indexer: nn.Module, context: ForwardContext, *args: Any, **kwargs: Any) -> Tensor:
    """`[1, this rank's tokens, budget]`: each query's keys, as positions among all tokens, or -1."""
    partition, (name,) = context.partition, PREPARE & names_used(indexer)
    keys = _Keys(own_forward(indexer).__globals__[name], context)
    with suppress(_Gathered):
        rebound(indexer, {name: keys.gather})(*args, **kwargs)

    def run(rows: slice, prepared: Any, mask: Tensor) -> Tensor:
        def part(value: Any) -> Any:
            if isinstance(value, ShardedMask):
                return mask
            if isinstance(value, tuple):
                return tuple(map(part, value))
            per_token = isinstance(value, Tensor) and value.shape[:2] == (1, len(partition.rows))
            return value[:, rows] if per_token else value

        forward = rebound(indexer, {name: lambda *_, **__: prepared})
        return forward(*map(part, args), **{key: part(value) for key, value in kwargs.items()})

    if not len(partition.own):  # the dummy token takes the place of the first one
        return run(slice(1), *keys.between(0, 1))
    chosen = []
    for rows, start, end in _tiles(partition, _tile_size(indexer, context, keys.pooled)):
        indices = run(rows, *keys.between(start, end))
        chosen.append(torch.where(indices < 0, indices, indices + start))
    return torch.cat(chosen, 1)


def _tile_size(indexer: nn.Module, context: ForwardContext, pooled: int) -> int:
    """Each head scores a tile against the tile itself and the rest of its first document."""
    heads = getattr(indexer, "index_n_heads", None) or getattr(indexer, "n_heads", USUAL_HEADS)
    pairs = tile_tokens(2 * heads, context.sharding.device.type) * pooled
    longest = int(context.partition.unpadded.cu_seqlens.diff().max())
    return context.settings.tile_tokens or max(min(pairs // longest, math.isqrt(pairs)), 1)


def _tiles(partition: Partition, size: int) -> Iterator[tuple[slice, int, int]]:
    """Unbroken runs of this rank's rows, each with where its first document starts and where it ends."""
    own, cu_seqlens = partition.own, partition.unpadded.cu_seqlens
    breaks = ((own.diff() != 1).nonzero().flatten() + 1).tolist()
    for first, last in pairwise([0, *breaks, len(own)]):
        for row in range(first, last, size):
            rows = slice(row, min(row + size, last))
            start = cu_seqlens[torch.searchsorted(cu_seqlens, own[row], right=True) - 1]
            yield rows, int(start), int(own[rows.stop - 1]) + 1
