"""The cache of indexed attention. Keys and values are sharded as usual. The indexer's small keys are not."""

from typing import Protocol

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCompressedLayer

from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group
from sp_train.layout.rows import Rows
from sp_train.models.generation.buffer import GrowingBuffer
from sp_train.models.generation.index import CacheIndex
from sp_train.models.generation.key_map import KeyMap


class IndexerStates(DynamicCompressedLayer):
    """The part of a cache layer that the model's own indexer reads and writes."""

    def reorder_cache(self, rows: Tensor) -> None:
        for states in (self.compressed_states, self.compression_tails):
            states.update({name: held[rows.to(held.device)] for name, held in states.items()})


class _State(Protocol):
    group: Group
    key_map: KeyMap
    rows: Tensor
    length: int


class IndexedKeys:
    """Finds the keys that an indexer has chosen, for all layers. See `CachedKeys` in models/indexed/attention.py."""

    def __init__(self, index: CacheIndex, state: _State) -> None:
        self._index, self._state = index, state
        self._in_order = Rows(range(0))
        self._table: GrowingBuffer | None = None  # [1 + columns, batch]: this rank's row for each key, or -1

    @property
    def group(self) -> Group:
        return self._state.group

    def gathered(self, rows: Tensor) -> Tensor:
        held = self._index.held
        counts = [len(keys) for keys in held]
        if len(self._in_order) != sum(counts):
            self._in_order = Rows(torch.cat(held).argsort())  # keys are numbered in the order in which they are run
        return self._in_order.take(all_gather(rows[: counts[self.group.rank]], counts, self.group))

    def own_rows(self, columns: Tensor) -> Tensor:
        if self._table is None:
            self._table = GrowingBuffer(columns.new_empty(0, len(columns)))
            self._table.append(columns.new_full((1, len(columns)), -1))  # for the column -1
        if (known := self._table.count - 1) <= self._state.length:
            self._table.append(self._look_up(known, self._state.length + 1).to(columns.device, non_blocking=True))
        return self._table.rows.T.gather(1, columns.long() + 1)

    def _look_up(self, start: int, end: int) -> Tensor:
        """The table for these columns. After the prompt's, they are among the last keys to have arrived."""
        state, own = self._state, self._index.own
        first = max(len(own) - (end - start) * len(state.rows), 0) if start else 0
        keys, order = own[first:].sort()
        columns, rows = torch.cartesian_prod(torch.arange(start, end), state.rows).T
        table = torch.full_like(rows, -1)
        for term in state.key_map.keys(rows, columns, columns + 1).terms:
            found = term.among(keys)
            table[found.work > 0] = first + order[found.lo[found.work > 0]]
        return table.view(end - start, -1)
