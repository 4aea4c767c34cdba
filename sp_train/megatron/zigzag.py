"""Megatron's token order, which its rotary embeddings hard-code, and the plans that follow from it. Pure."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from sp_train.batch.presharded import AttentionSetup, HeldPlan, HeldTokens, place_as_held, plan_as_held
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.layout.ranges import Ranges, banded
from sp_train.profiling import stage


@dataclass(frozen=True)
class ZigzagShards:
    """The queries or the keys of a batch, on all ranks together. Each document is padded at its end."""

    batch: int
    cu_seqlens: tuple[int, ...]  # of one row's documents, were there no padding
    cu_seqlens_padded: tuple[int, ...]
    size: int  # of the group

    def columns(self, rank: int) -> Tensor:
        """A rank's tokens: of each document's `2 * size` chunks, number `rank` from the front and from the back."""
        edges = torch.tensor(self.cu_seqlens_padded)
        if self.size == 1:
            return torch.arange(self.cu_seqlens_padded[-1])
        chunk = edges.diff() // (2 * self.size)
        starts = torch.stack([edges[:-1] + rank * chunk, edges[1:] - (rank + 1) * chunk], dim=1)
        return Ranges(starts.flatten(), (starts + chunk[:, None]).flatten()).flatten()

    def held(self) -> list[Tensor]:
        """For each rank, the flat index of each row of its flattened `[tokens, batch]` tensor."""
        rows = torch.arange(self.batch) * self.cu_seqlens_padded[-1]
        return [(self.columns(rank)[:, None] + rows).flatten() for rank in range(self.size)]

    def unpadded(self) -> UnpaddedBatch:
        width, starts = self.cu_seqlens_padded[-1], torch.tensor(self.cu_seqlens_padded[:-1])
        lengths = torch.tensor(self.cu_seqlens).diff().repeat(self.batch)
        starts = (torch.arange(self.batch)[:, None] * width + starts).flatten()
        cu_seqlens = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        return UnpaddedBatch((self.batch, width), Ranges(starts, starts + lengths).flatten(), cu_seqlens)

    def place(self, rank: int) -> HeldTokens:
        return place_as_held(self.unpadded(), self.held(), rank)


def plan_zigzag(
    queries: ZigzagShards,
    keys: ZigzagShards,
    window: tuple[int | None, int | None],
    setup: AttentionSetup,
    within: Ranges | None = None,
) -> HeldPlan:
    """`within` narrows each query's keys."""
    # A cached plan outlives the caller's default device and inference mode.
    with stage("plan"), torch.device("cpu"), torch.inference_mode(False):
        held_queries, held_keys = queries.place(setup.rank), keys.place(setup.rank)
        mask = banded(held_queries.unpadded.cu_seqlens, held_keys.unpadded.cu_seqlens, *window)
        if within is not None:
            lo = mask.lo.maximum(within.lo)
            mask = Ranges(lo, mask.hi.minimum(within.hi).maximum(lo))
        return plan_as_held(mask, held_queries, held_keys, setup)


plan_zigzag_once = lru_cache(maxsize=32)(plan_zigzag)  # a pipeline stage has several micro-batches in flight
