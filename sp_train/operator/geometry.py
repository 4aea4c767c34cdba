"""From contiguous `[batch, tokens]` shards to a plan. Pure, and cached: a model's layers pay for planning once."""

import logging
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from sp_train.layout.cost import Hardware, Workload, explain, rank_layouts
from sp_train.layout.placement import Layout, Placement
from sp_train.layout.plan import Plan, make_plan
from sp_train.layout.ranges import Ranges, banded
from sp_train.layout.rows import Rows

logger = logging.getLogger("sp_train")
JOINT = -1  # the owner of a token that every rank holds


@dataclass(frozen=True)
class Tokens:
    """The queries or the keys. A batch row is the ranks' shards in order, with the joint tokens before or after."""

    lengths: tuple[int, ...]  # of each rank's shard
    held: tuple[int, ...]  # by each rank's tensor: the shard, then any padding that a split has added
    joint: int
    front: bool
    borders: tuple[int, ...] = ()  # of the samples, with the batch rows laid end to end
    padding: tuple[int, ...] = ()  # where padding starts and ends, in turn, counted like the borders

    @property
    def total(self) -> int:
        return sum(self.lengths) + self.joint

    def columns(self, rank: int) -> tuple[Tensor, Tensor]:
        """For each token of a batch row its owner, and its column in the owner's tensor (in `rank`'s, if joint)."""
        owner = torch.arange(len(self.lengths)).repeat_interleave(torch.tensor(self.lengths))
        column = torch.cat([torch.arange(length) for length in self.lengths])
        joint_owner, joint_column = torch.full((self.joint,), JOINT), torch.arange(self.joint)
        if self.front:
            return torch.cat([joint_owner, owner]), torch.cat([joint_column, column + self.joint])
        return torch.cat([owner, joint_owner]), torch.cat([column, joint_column + self.held[rank]])


@dataclass(frozen=True)
class Geometry:
    """All that a plan depends on."""

    batch: int
    queries: Tokens
    keys: Tokens  # whole keys are one shard
    window: tuple[int | None, int | None]
    shape: tuple[int, int, int, int]  # heads, KV heads, width, bytes of an element
    rank: int
    nodes: tuple[int, ...]
    hardware: Hardware
    strategy: str
    head_degree: int | None
    head_chunks: int | None


@dataclass(frozen=True)
class Stream:
    """The tokens that take part, padding dropped and batch rows end to end. A plan's positions count these."""

    source: Tensor  # of each position, in the whole `[batch * total]`
    placement: Placement
    rows: Rows  # of this rank's flattened tensor, in the placement's order


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    queries: Stream
    keys: Stream


@lru_cache(maxsize=16)
def prepare(geometry: Geometry) -> Prepared:
    # The cache outlives the caller's default device and inference mode.
    with torch.device("cpu"), torch.inference_mode(False):
        rank, whole_keys = geometry.rank, len(geometry.keys.lengths) == 1
        queries = _stream(geometry.queries, geometry.batch, rank)
        keys = _stream(geometry.keys, geometry.batch, 0 if whole_keys else rank)
        mask = banded(geometry.queries.borders, geometry.keys.borders, *geometry.window)
        mask = mask[queries.source].among(keys.source)
        if whole_keys:
            mine = Placement((queries.placement.owned[rank],), queries.placement.shared)
            return Prepared(make_plan(mask, mine, keys.placement, Layout(1, 1), 0), queries, keys)

        shape, fixed = geometry.shape, (queries.placement, keys.placement)
        workload = Workload([(mask, 1.0)], *shape, geometry.nodes, geometry.hardware, fixed)
        estimates = rank_layouts(workload, geometry.strategy, geometry.head_degree, geometry.head_chunks)
        layout = estimates[0].layout
        if rank == 0 and (shape, layout) not in _announced:
            _announced.add((shape, layout))
            logger.info("attention with strategy=%r uses %s", geometry.strategy, explain(estimates))
        return Prepared(make_plan(mask, *fixed, layout, rank), queries, keys)


_announced: set[tuple[tuple[int, ...], Layout]] = set()


def _stream(tokens: Tokens, batch: int, rank: int) -> Stream:
    source = Ranges(*torch.tensor([0, *tokens.padding, batch * tokens.total]).view(-1, 2).T).flatten()
    owner, column = (x.repeat(batch)[source] for x in tokens.columns(rank))
    counts = (owner - JOINT).bincount(minlength=len(tokens.lengths) + 1)
    shared, *owned = owner.argsort(stable=True).split(counts.tolist())
    mine = torch.cat([owned[rank], shared])
    rows = source[mine] // max(tokens.total, 1) * (tokens.held[rank] + tokens.joint) + column[mine]
    return Stream(source, Placement(tuple(owned), shared), Rows(rows))
