"""A transformers cache of which each rank holds a part.

A layer's `update` takes this forward's keys and returns this rank's, as one row. So whatever a model caches is what is
stored: latent attention keeps its latents, and layers that share keys store them once.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DummyLayer,
    DynamicCache,
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from sp_train.batch.partition import with_dummy_token
from sp_train.comm.groups import Group
from sp_train.comm.routing import Routing, plan_route, route
from sp_train.errors import UnsupportedModelError
from sp_train.layout.rows import Rows
from sp_train.models.generation.buffer import GrowingBuffer
from sp_train.models.generation.index import CacheIndex, Move
from sp_train.models.generation.indexed import IndexedKeys, IndexerStates
from sp_train.models.generation.key_map import KeyMap


class CacheState:
    """What the layers of one cache share."""

    def __init__(self, group: Group, key_map: KeyMap) -> None:
        self.group = group  # the ranks that share a row's keys: this one alone, once the rows are divided
        self.key_map = key_map
        self.rows = torch.arange(key_map.spans.shape[2])  # of the batch, which this rank runs; an unbroken range
        self.row_counts: list[int] | None = None  # once the rows are divided, how many each rank decodes
        self.gathers_logits = False  # whether every rank then needs the other ranks' rows of the logits
        self.length = 0  # as the model is told. Each prefill chunk is a part of the whole prompt, so 0 until the last.
        self.arriving = Rows(torch.empty(0, dtype=torch.int64))  # those of this forward's tokens that this rank keeps
        self.latest: CacheIndex | None = None  # of the layer that was updated last


class ShardedLayer(CacheLayerMixin):
    supports_early_init = False

    def __init__(self, index: CacheIndex, state: CacheState) -> None:
        super().__init__()
        self.index, self.state, self.is_sliding = index, state, index.window is not None
        self.buffers: list[GrowingBuffer] = []

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.buffers, self.is_initialized = (
            [GrowingBuffer(_as_rows(states)) for states in (key_states, value_states)],
            True,
        )

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """From `[batch, heads, tokens, dim]` to `[1, heads, this rank's keys or a dummy, dim]`."""
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        state, change, visible = self.state, self.index.change, []
        state.latest = self.index
        for buffer, states in zip(self.buffers, (key_states, value_states), strict=True):
            rows = buffer.append(state.arriving.take(_as_rows(states)))
            visible.append(_as_states(with_dummy_token(rows)))
            if isinstance(change, Move):
                buffer.replace(route(rows, change.held, change.wanted, state.group))
            elif change is not None:
                buffer.replace(change.take(rows))
        unchanged = change is None and self.buffers[0].count
        self.keys, self.values = visible if unchanged else (_as_states(buffer.rows) for buffer in self.buffers)
        return visible[0], visible[1]

    def move(self, routing: Routing) -> None:
        for buffer in self.buffers:
            buffer.replace(routing(buffer.rows))
        self.keys, self.values = (_as_states(buffer.rows) for buffer in self.buffers)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length, window = self.state.length, self.index.window
        offset = 0 if window is None else max(length - window + 1, 0)
        return length - offset + query_length, offset

    def get_seq_length(self) -> int:
        return self.state.length

    def get_max_length(self) -> int:
        return self.index.window or -1


class IndexedLayer(ShardedLayer, IndexerStates):
    """Of attention with an indexer."""


class ShardedCache(Cache):
    """Recurrent layers keep transformers' own states, whole on every rank: they do not grow with the length."""

    def __init__(self, config: Any, group: Group, key_map: KeyMap) -> None:
        self.state = CacheState(group, key_map)
        self.indices: dict[int | None, CacheIndex] = {}
        super().__init__(layers=[self._shard(layer) for layer in DynamicCache(config=config).layers])

    def _shard(self, layer: Any) -> Any:
        if type(layer) in (LinearAttentionLayer, DummyLayer):
            return layer
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer, DynamicCompressedLayer):
            raise UnsupportedModelError(
                f"The model's cache has a {type(layer).__name__}, which cannot be sharded. Generate with "
                "use_cache=False, or load the model with another attention name."
            )
        window, group = getattr(layer, "sliding_window", None), self.state.group
        kind = IndexedLayer if type(layer) is DynamicCompressedLayer else ShardedLayer
        return kind(self.indices.setdefault(window, CacheIndex(window, group.rank, group.size)), self.state)

    @cached_property
    def indexed_keys(self) -> IndexedKeys:
        return IndexedKeys(self.indices[None], self.state)

    def expect(self, arriving: Sequence[Tensor], own: Rows, next_columns: Tensor, spread: bool = False) -> None:
        """Before a forward: the keys that each rank will add, and which of this rank's tokens make its `own`."""
        self.state.arriving, self.state.latest = own, None
        for index in self.indices.values():
            index.advance(arriving, self.state.key_map, self.state.rows, next_columns, spread)

    @property
    def can_drop_rows(self) -> bool:
        """Not if a layer has passed the cache by: a step refuses that, and must do so on every rank."""
        keyless = (LinearAttentionLayer, DummyLayer)
        return all(type(x) in keyless or (isinstance(x, ShardedLayer) and x.is_initialized) for x in self.layers)

    def keep_rows(self, rows: Tensor) -> None:
        """From now on this rank runs only these rows of the batch."""
        self.state.rows = rows
        for layer in self.layers:
            if isinstance(layer, LinearAttentionLayer | IndexedLayer):
                layer.reorder_cache(rows)

    def divide_by_rows(self, shares: Sequence[Tensor], wanted: Mapping[CacheIndex, Sequence[Tensor]]) -> None:
        """Each rank gets its share of the rows, and for each kind of layer the `wanted` keys, which those rows read."""
        group = self.state.group
        for index, keys in wanted.items():
            move = Move.between(index.kept, keys)
            routing = plan_route(move.held, move.wanted, group)
            for layer in self._layers_of(index):
                layer.move(routing)
            index.reset([keys[group.rank]], rank=0)
        self.state.group, self.state.row_counts = Group(), [len(rows) for rows in shares]
        # A rank with no rows runs the first as a dummy, since ZeRO-3 and FSDP wait for every rank.
        self.keep_rows(shares[group.rank] if len(shares[group.rank]) else shares[0][:1])

    def bytes_for(self, keys: Mapping[CacheIndex, int]) -> int:
        """The memory that so many keys and values would take, in each kind of layer."""
        buffers = [
            (kv, count) for index, count in keys.items() for layer in self._layers_of(index) for kv in layer.buffers
        ]
        return sum(kv.row_bytes * count for kv, count in buffers)

    def _layers_of(self, index: CacheIndex) -> list[ShardedLayer]:
        return [layer for layer in self.layers if isinstance(layer, ShardedLayer) and layer.index is index]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.state.length

    @property
    def nbytes(self) -> int:
        """The memory that keys and values take on this rank, room to grow included."""
        return sum(kv.buffer.nbytes for layer in self.layers for kv in getattr(layer, "buffers", ()))


def _as_rows(states: Tensor) -> Tensor:
    return states.transpose(1, 2).flatten(0, 1)


def _as_states(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1)[None]
