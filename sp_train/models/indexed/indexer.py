"""Runs a model's own indexer on this rank's tokens, and chooses among all ranks' keys. Nothing is tokens by tokens.

The indexer's forward makes its queries and keys as usual. Three of its steps are ours:

    prepare    hands it the tokens of the pools that this rank completes, which may come from other ranks
    its cache  takes the finished keys, and hands back a stand-in that notes how they are scored (scores.py)
    select     gathers all ranks' keys, and finds the best on each query's path
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.order import TokenOrder
from sp_train.batch.partition import with_dummy_token
from sp_train.comm.collectives import all_gather
from sp_train.kernels.indexed.scoring import best_keys
from sp_train.memory.tiles import tile_tokens
from sp_train.models.context import ForwardContext, ShardedMask
from sp_train.models.hooks.carried import Carried, carried_through
from sp_train.models.hooks.keywords import refuse_unread
from sp_train.models.hooks.rebinding import names_used, own_forward, redirected
from sp_train.models.indexed.pools import Pools, plan_pools, pools_by_document
from sp_train.models.indexed.scores import LazyScores, operands
from sp_train.strategies.function import SavedAttention

# The functions of an indexer that scores single tokens, and of one that scores pools.
SELECT_AFTER = {
    "prepare_indexer_keys": "select_indexer_tokens",
    "prepare_compression_groups": "select_compression_indices",
}
TOP_K = "select_topk_indices"  # it decides how ties fall, so the model's own is used


def is_indexer(module: nn.Module) -> bool:
    return not names_used(module).isdisjoint(SELECT_AFTER)


def next_saved(args: tuple, kwargs: dict[str, Any]) -> SavedAttention | None:
    """Where a module with these arguments keeps a result for its recomputation, under `keep_attention`."""
    return next((x.next_saved() for x in (*args, *kwargs.values()) if isinstance(x, ShardedMask)), None)


@dataclass
class IndexerState(Carried):
    """What an indexer carries from a chunk of a prompt to the next. It is whole on every rank."""

    keys: Tensor | None = None  # [pools, dim]
    kept: Tensor | None = None  # the tokens of unfinished pools: see `Lookback`
    latest: tuple[TokenOrder, Pools] | None = None

    def for_cache(self) -> tuple[Tensor, Tensor]:
        """After the last chunk: each document's keys, and the tokens of its unfinished pool followed by zeros."""
        assert self.latest and self.keys is not None and self.kept is not None
        (order, pools), device = self.latest, self.keys.device
        ends, reach = order.forest.ends, pools.size - 1
        last_tokens = nn.functional.pad(order.lookback(reach).at_ends(self.kept, len(ends)), (0, 0, 0, pools.size))
        columns = (reach - order.paths.depths[ends] % pools.size)[:, None] + torch.arange(pools.size)
        tails = last_tokens.take_along_dim(columns[..., None].to(device), 1)
        return self.keys[pools_by_document(order, pools).to(device)], tails


@torch.no_grad()
def choose_keys(indexer: nn.Module, forward: Any, context: ForwardContext, /, *args: Any, **kwargs: Any) -> Tensor:
    """`[1, this rank's tokens, at most the budget]`: each query's keys, as positions among all tokens, or -1."""
    saved = next_saved(args, kwargs)
    if saved and saved.tensors:
        return saved.pop()[0]
    call = _IndexerCall(indexer, context, *carried_through(indexer, context, "none", IndexerState))
    (prepare,) = names_used(indexer).intersection(SELECT_AFTER)
    with redirected(indexer, {prepare: call.prepare, SELECT_AFTER[prepare]: call.select}):
        indices = forward(*args, **kwargs | {"cache": call})
    if saved:
        saved.put([indices])
    return indices


@dataclass(frozen=True)
class _IndexerCall:
    """The methods take the arguments of the model's functions, after that function itself."""

    indexer: nn.Module
    context: ForwardContext
    order: TokenOrder
    state: IndexerState

    def prepare(
        self, own: object, states: Tensor, mask: object, group_size: int | None = None, **unread: Any
    ) -> Tensor | tuple[Tensor, None]:
        refuse_unread(self.indexer, unread)
        pools = self.order.planned(plan_pools, group_size or 1)
        lookback = self.order.lookback(pools.size - 1)
        buffer = lookback.lay_out(states[0, : self.order.tokens], self.state.kept)
        self.state.kept, self.state.latest = lookback.kept.take(buffer).clone(), (self.order, pools)
        tokens = with_dummy_token(pools.own.take(buffer).view(-1, pools.size, buffer.shape[1]))[None]
        return (tokens, None) if group_size else tokens[:, :, 0]

    def get_compression_tail(self, layer_idx: int) -> None:
        """`prepare` finds the tokens of an unfinished pool by itself."""

    def update_compressed_states(self, keys: Tensor, *_: Any, **__: Any) -> LazyScores:
        return LazyScores(self.indexer, keys)

    def select(
        self,
        own: object,
        scores: object,
        mask: object,
        budget: int,
        group_size: int = 1,
        include_tail: bool = True,
        **unread: Any,
    ) -> Tensor:
        refuse_unread(self.indexer, unread)
        q, k, weights = operands(self.indexer, scores)
        order, state, pools = self.order, self.state, self.order.planned(plan_pools, group_size)
        k = k[: pools.counts[order.group.rank]]
        if any(pools.counts):
            k = pools.in_order.take(all_gather(k, pools.counts, order.group))
        state.keys = k = k if state.keys is None else torch.cat([state.keys, k])
        rows, count, top = slice(order.tokens), budget // group_size, own_forward(self.indexer).__globals__[TOP_K]
        tile_values = tile_tokens(1, q.device.type)
        if queries := self.context.settings.tile_tokens:
            tile_values = min(tile_values, queries * q.shape[1] * len(k))
        with torch.autocast(q.device.type, enabled=False):
            chosen = best_keys(q[rows], k, weights[rows], pools.candidates, count, top, tile_values)
        return with_dummy_token(pools.tokens(chosen, include_tail))[None]
