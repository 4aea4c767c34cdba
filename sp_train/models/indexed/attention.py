"""Shards an attention module that has an indexer. Queries stay where they are, and keys or latents are gathered.

In decoding it is the other way round: every rank has the few queries, and attends to the chosen keys that it holds.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sp_train.batch.partition import with_dummy_token, without_dummy_token
from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group
from sp_train.compat.patching import surrounded
from sp_train.errors import UnsupportedModelError
from sp_train.kernels import Scores
from sp_train.kernels.indexed.contract import Selection
from sp_train.layout.ranges import Ranges
from sp_train.memory.tiles import tile_tokens
from sp_train.models.context import CachedMask, Decoding, ForwardContext, Training
from sp_train.models.hooks.carried import Carried, carried_through
from sp_train.models.hooks.latent import EXPAND, Expand, expands_affinely, read_expansion
from sp_train.models.hooks.rebinding import redirected, shard_forward
from sp_train.models.indexed.function import indexed_attention
from sp_train.models.indexed.indexer import choose_keys, is_indexer, next_saved
from sp_train.models.indexed.pools import key_spans
from sp_train.profiling import stage
from sp_train.strategies.function import SavedAttention
from sp_train.strategies.latent import Expansion

BUILD_MASK = "build_attention_mask_from_topk"
ALIGNMENT = 16  # features, to which a latent is padded so that a kernel reads whole vectors


class CachedKeys(Protocol):
    """Where the keys of a sharded cache are. The cache has one as `indexed_keys`."""

    @property
    def group(self) -> Group: ...

    def gathered(self, rows: Tensor) -> Tensor:
        """From this rank's rows of the cache to all ranks', in the order of their positions."""

    def own_rows(self, columns: Tensor) -> Tensor:
        """From each batch row's `[batch, any]` columns to this rank's rows of the cache, or to -1."""


def shard_indexed_attention(module: nn.Module) -> None:
    shard_forward(module, _attend, in_decoding=True)
    for indexer in filter(is_indexer, module.modules()):
        shard_forward(indexer, choose_keys)


def _attend(
    module: nn.Module, forward: Callable[..., Any], context: ForwardContext, /, *args: Any, **kwargs: Any
) -> Any:
    cached = None if isinstance(context.mode, Training) else kwargs["cache"].indexed_keys
    call = _AttentionCall(module, context, next_saved(args, kwargs), cached)

    def build_mask(
        own: object, config: object, topk_indices: Tensor, query_states: Tensor, kv_length: int
    ) -> _ChosenKeys:
        return _ChosenKeys(call, topk_indices)

    with ExitStack() as stack:
        stack.enter_context(redirected(module, {BUILD_MASK: build_mask}))
        if expands_affinely(module):
            stack.enter_context(surrounded(module, EXPAND, call.hold_back))
        return forward(*args, **kwargs)


@dataclass
class _AttentionCall:
    module: nn.Module
    context: ForwardContext
    kept: SavedAttention | None
    cached: CachedKeys | None
    expansion: Expansion | None = None
    latent: Tensor | None = None

    def hold_back(self, expand: Expand, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """In place of `expand_kv`: the two parts of the latent go on as the keys and the values."""
        matrix, key_dim = read_expansion(expand, first, second)
        self.expansion = Expansion(nn.functional.pad(matrix, (0, 0, 0, 0, 0, -len(matrix) % ALIGNMENT)), key_dim)
        self.latent = first
        return first, second

    def joined(self, k: Tensor, v: Tensor) -> Tensor:
        """As the kernels take them. A latent ends in ones: the first stands for the bias, and the others align it."""
        if self.expansion is None:
            return torch.cat([k, v], 2)
        return torch.cat([k, v, k.new_ones(*k.shape[:2], len(self.expansion.matrix) - k.shape[2] - v.shape[2])], 2)


class _ChosenKeys(CachedMask):
    def __init__(self, call: _AttentionCall, indices: Tensor) -> None:
        super().__init__(call.context, None)
        self._call, self._indices = call, indices

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores, sinks: Tensor | None) -> Tensor:
        call, context, partition = self._call, self.context, self.context.partition
        unexpected = call.cached is None and key.shape[2] != len(partition.rows)
        if self._indices.ndim != 3 or unexpected or (call.latent is not None and key is not call.latent):
            raise UnsupportedModelError(
                f"{type(call.module).__name__} has other keys than its layer's tokens, so it cannot be sharded. Load "
                "the model with another attention name."
            )
        attend = partial(indexed_attention, sinks=sinks, expansion=call.expansion, kernel=context.settings.kernel)
        tile_values = tile_tokens(1, query.device.type)
        k, v = (x.squeeze(0).transpose(0, 1) for x in (key, value))
        if call.cached and isinstance(context.mode, Decoding):
            kv, selection = self._own_keys(call.cached, k, v, tile_values)
            return attend(query[:, :, 0], kv, selection, scores, keys_over=call.cached.group)[:, None]

        order, _ = carried_through(call.module, context, "none", Carried)
        q, kv = without_dummy_token(query.transpose(1, 2), order.tokens), call.joined(k, v)
        with stage("exchange"):
            if call.cached:
                kv = call.cached.gathered(kv)
            else:
                own = without_dummy_token(kv[None], order.tokens)
                kv = order.by_slot.take(all_gather(own, order.placement.counts, order.group))
        selection = Selection(self._indices[0, : len(q)].int(), order.planned(key_spans), tile_values)
        with stage("kernel"):
            return with_dummy_token(attend(q, kv, selection, scores, kept=call.kept))[None]

    def _own_keys(self, cached: CachedKeys, k: Tensor, v: Tensor, tile_values: int) -> tuple[Tensor, Selection]:
        """Copies only the chosen keys out of the cache, each batch row's together."""
        rows = cached.own_rows(self._indices[:, 0])
        (batch, budget), chosen = rows.shape, rows.clamp(min=0).flatten()
        indices = torch.arange(batch * budget, dtype=torch.int32, device=rows.device).view_as(rows)
        spans = Ranges(budget * torch.arange(batch), budget * torch.arange(1, batch + 1))
        selection = Selection(indices.masked_fill_(rows < 0, -1), spans, tile_values)
        return self._call.joined(k[chosen], v[chosen]), selection
