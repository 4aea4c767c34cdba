"""Megatron's token order, which its rotary embeddings hard-code, and the plans that follow from it. Pure."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from sp_train.layout.cost import Hardware, Workload, rank_layouts
from sp_train.layout.placement import Placement
from sp_train.layout.plan import Plan, make_plan
from sp_train.layout.ranges import Ranges, banded
from sp_train.layout.rows import Rows


def zigzag(borders: tuple[int, ...], size: int, rank: int) -> Tensor:
    """A rank's tokens: of each document's `2 * size` chunks, number `rank` from the front and from the back."""
    if size == 1:
        return torch.arange(borders[-1])
    edges = torch.tensor(borders)
    chunk = edges.diff() // (2 * size)
    starts = torch.stack([edges[:-1] + rank * chunk, edges[1:] - (rank + 1) * chunk], dim=1)
    return Ranges(starts.flatten(), (starts + chunk[:, None]).flatten()).flatten()


@dataclass(frozen=True)
class Documents:
    """The queries or the keys of one batch row, on all ranks together."""

    real: tuple[int, ...]  # borders, were there no padding
    padded: tuple[int, ...]  # each document is padded at its end

    def borders(self, batch: int) -> list[int]:
        """Without padding, and with the batch rows end to end. A plan's positions count the same way."""
        return [0, *(row * self.real[-1] + border for row in range(batch) for border in self.real[1:])]

    def positions(self, batch: int, size: int) -> list[Tensor]:
        """For each rank the position of each row of its flattened `[tokens, batch]` tensor, or -1 for padding."""
        starts = torch.tensor(self.padded[:-1])
        position = torch.full((self.padded[-1], batch), -1)
        is_real = Ranges(starts, starts + torch.tensor(self.real).diff()).flatten()
        position[is_real] = torch.arange(batch * self.real[-1]).view(batch, -1).T
        return [position[zigzag(self.padded, size, rank)].flatten() for rank in range(size)]


@dataclass(frozen=True)
class Geometry:
    """All that a plan depends on."""

    batch: int
    queries: Documents
    keys: Documents
    window: tuple[int | None, int | None]
    shape: tuple[int, int, int, int]  # heads, KV heads, width, bytes of an element
    size: int
    rank: int
    hardware: Hardware
    fetch: str
    head_degree: int


def prepare(geometry: Geometry, within: Ranges | None = None) -> tuple[Plan, Rows, Rows]:
    """The plan, and the rows of this rank's queries and keys that take part. `within` narrows each query's keys."""
    # A cached plan outlives the caller's default device and inference mode.
    with torch.device("cpu"), torch.inference_mode(False):
        sides = geometry.queries, geometry.keys
        mask = banded(geometry.queries.borders(geometry.batch), geometry.keys.borders(geometry.batch), *geometry.window)
        if within is not None:
            lo = mask.lo.maximum(within.lo)
            mask = Ranges(lo, mask.hi.minimum(within.hi).maximum(lo))
        positions = [side.positions(geometry.batch, geometry.size) for side in sides]
        queries, keys = (Placement(tuple(held[held >= 0] for held in side)) for side in positions)
        q_rows, k_rows = (Rows((side[geometry.rank] >= 0).nonzero().flatten()) for side in positions)
        workload = Workload([(mask, 1.0)], *geometry.shape, (0,) * geometry.size, geometry.hardware, (queries, keys))
        layout = rank_layouts(workload, geometry.fetch, geometry.head_degree)[0].layout
        return make_plan(mask, queries, keys, layout, geometry.rank), q_rows, k_rows


prepare_once = lru_cache(maxsize=32)(prepare)  # a pipeline stage has several micro-batches in flight
