"""Which token comes before which, in documents that may share their beginnings.

Attention reads a tree through its mask. A convolution, a recurrence and an indexer follow each token's *path*: the
tokens of its own document up to it, wherever those are run.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from sp_train.batch.partition import Partition
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.layout.mask import Mask
from sp_train.layout.ranges import Ranges

# The padding that a layer of the plain model runs through: none, that inside a document, or also that before a row.
Padding = Literal["none", "inner", "left"]


@dataclass(frozen=True)
class Forest:
    """A *slot* is a token that is run, or a column of the padding before one. A parent is numbered below its child."""

    parent: Tensor  # [slots]: the slot before it on its path, or -1
    slot: Tensor  # [positions]: of each token that is run
    ends: Tensor  # [documents]: the last slot of each

    def slots_before(self, position: int) -> int:
        return int(self.slot[position - 1]) + 1 if position else 0

    def ending_at(self, slots: Tensor, length: int) -> Tensor:
        """`[slots, length]`: the last slots of each one's path, in order, itself included. Before a document, -1."""
        columns = slots.new_empty(len(slots), length)
        for column in reversed(range(length)):
            columns[:, column] = slots
            slots = self.parent[slots].masked_fill_(slots < 0, -1)
        return columns

    def tips(self, done: int) -> Tensor:
        """Those of the first `done` slots from which a later slot or a generated token goes on, in rising order."""
        slots = torch.cat([self.parent[done:], self.ends])
        return slots[(slots >= 0) & (slots < done)].unique()

    def paths(self, slots: Tensor) -> Mask:
        """The whole path of each slot, itself included, as unbroken ranges from the last to the first."""
        every = torch.arange(len(self.parent))
        run_start = every.masked_fill(self.parent == every - 1, 0).cummax(0).values
        terms: list[Ranges] = []
        while not terms or bool((slots >= 0).any()):
            starts = run_start[slots].masked_fill_(slots < 0, 0)
            terms.append(Ranges(starts, slots + 1))
            slots = self.parent[starts]
        return Mask(tuple(terms))


@dataclass(frozen=True)
class Paths:
    """A *token* is one of the unpadded batch's, and a *position* numbers those that are run, parents first."""

    unpadded: UnpaddedBatch
    token: Tensor  # [positions]: the token that is run there
    position: Tensor  # [tokens]: where it, or its equal, is run
    _forests: dict[Padding, Forest] = field(default_factory=dict)

    @classmethod
    def of(cls, partition: Partition) -> "Paths":
        positions = partition.positions
        return cls(partition.unpadded, partition.tree.token if partition.tree else positions, positions)

    @property
    def depths(self) -> Tensor:
        """`[positions]`: how many real tokens each one's path has, itself included."""
        cu_seqlens = self.unpadded.cu_seqlens
        return self.token + 1 - self.unpadded.per_token(cu_seqlens[:-1])[self.token]

    def forest(self, padding: Padding) -> Forest:
        if padding not in self._forests:
            gaps = padding_before(self.unpadded, padding)[self.token]
            slot = (gaps + 1).cumsum(0) - 1
            parent = torch.arange(len(slot) + int(gaps.sum())) - 1
            parent[slot - gaps] = slot[self.position[self.token - 1]].masked_fill_(self.depths == 1, -1)
            self._forests[padding] = Forest(parent, slot, slot[self.position[self.unpadded.cu_seqlens[1:] - 1]])
        return self._forests[padding]


def padding_before(unpadded: UnpaddedBatch, padding: Padding) -> Tensor:
    """`[tokens]`: how many columns of such padding stand directly before each real token."""
    flat_index, width = unpadded.flat_index, unpadded.shape[1]
    if padding == "none":
        return torch.zeros_like(flat_index)
    gaps = (flat_index.diff(prepend=torch.tensor([-1])) - 1).minimum(flat_index % width)
    firsts = unpadded.cu_seqlens[:-1]
    opens_row = gaps[firsts] == flat_index[firsts] % width
    return gaps.index_fill_(0, firsts[~opens_row] if padding == "left" else firsts, 0)
