"""From contiguous `[batch, tokens]` shards to a plan. Pure, and cached: a model's layers pay for planning once."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from sp_train.batch.presharded import NOWHERE, AttentionSetup, HeldPlan, HeldTokens, place_as_held, plan_as_held
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.layout.ranges import Ranges, banded
from sp_train.profiling import stage


@dataclass(frozen=True)
class ContiguousShards:
    """The queries or the keys. A batch row is the ranks' shards in order, with the joint tokens before or after."""

    batch: int
    lengths: tuple[int, ...]  # of each rank's shard. Whole keys are one shard.
    held: tuple[int, ...]  # by each rank's tensor: the shard, then any padding that a split has added
    joint: int
    front: bool
    cu_seqlens: tuple[int, ...] = ()  # of the samples, with the batch rows laid end to end
    padding: tuple[int, ...] = ()  # where padding starts and ends, in turn, counted like `cu_seqlens`

    @property
    def total(self) -> int:
        return sum(self.lengths) + self.joint

    def columns(self, rank: int) -> Tensor:
        """For each token of a rank's tensor, its column in the whole row, or NOWHERE."""
        own = torch.arange(self.held[rank]) + sum(self.lengths[:rank]) + (self.joint if self.front else 0)
        own[self.lengths[rank] :] = NOWHERE
        return torch.cat([self._joint_columns(), own] if self.front else [own, self._joint_columns()])

    def place(self, rank: int) -> HeldTokens:
        flat_index = Ranges(*torch.tensor([0, *self.padding, self.batch * self.total]).view(-1, 2).T).flatten()
        cu_seqlens = torch.searchsorted(flat_index, torch.tensor(self.cu_seqlens))
        unpadded = UnpaddedBatch((self.batch, self.total), flat_index, cu_seqlens)
        held = [self._in_every_row(self.columns(peer)) for peer in range(len(self.lengths))]
        return place_as_held(unpadded, held, rank if len(held) > 1 else 0, self._in_every_row(self._joint_columns()))

    def _joint_columns(self) -> Tensor:
        return torch.arange(self.joint) + (0 if self.front else sum(self.lengths))

    def _in_every_row(self, columns: Tensor) -> Tensor:
        flat_index = torch.arange(self.batch)[:, None] * self.total + columns
        return flat_index.masked_fill(columns == NOWHERE, NOWHERE).flatten()


@lru_cache(maxsize=16)
def plan_shards(
    queries: ContiguousShards, keys: ContiguousShards, window: tuple[int | None, int | None], setup: AttentionSetup
) -> HeldPlan:
    # The cache outlives the caller's default device and inference mode.
    with stage("plan"), torch.device("cpu"), torch.inference_mode(False):
        held_queries, held_keys = queries.place(setup.rank), keys.place(setup.rank)
        mask = banded(queries.cu_seqlens, keys.cu_seqlens, *window)  # a window counts padding, as a dense mask does
        mask = mask[held_queries.unpadded.flat_index].among(held_keys.unpadded.flat_index)
        return plan_as_held(mask, held_queries, held_keys, setup)
