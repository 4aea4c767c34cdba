"""Batches that arrive already divided among the ranks, as the operator's and Megatron's do.

They are unpadded like any other. But their tokens stay where they are, and the plan is made to fit.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.comm.groups import Group
from sp_train.layout.cost import ACCELERATOR, CPU, Hardware, Workload, explain, rank_layouts
from sp_train.layout.placement import Layout, Placement
from sp_train.layout.plan import Plan, make_plan
from sp_train.layout.ranges import Ranges
from sp_train.layout.rows import Rows

logger = logging.getLogger("sp_train")
NOWHERE = -1  # the flat index of a row that only fills up a rank's tensor


@dataclass(frozen=True)
class HeldTokens:
    """The queries or the keys of a batch. A plan's positions count its unpadded tokens."""

    unpadded: UnpaddedBatch
    placement: Placement
    rows: Rows  # of this rank's flattened tensor that are not padding, in the placement's order


def place_as_held(
    unpadded: UnpaddedBatch, held: Sequence[Tensor], rank: int, replicated: Tensor | None = None
) -> HeldTokens:
    """`held[r]` is the flat index of each row of rank r's tensor. Every rank holds the flat indices `replicated`."""
    position = torch.full((unpadded.shape[0] * unpadded.shape[1] + 1,), -1)  # the last entry is for NOWHERE
    position[unpadded.flat_index] = torch.arange(len(unpadded))
    is_shared = torch.zeros_like(position, dtype=torch.bool)
    if replicated is not None:
        is_shared[replicated] = position[replicated] >= 0
    is_owned = (position >= 0) & ~is_shared

    mine = held[rank]
    owned = tuple(position[flat_index[is_owned[flat_index]]] for flat_index in held)
    rows = torch.cat([is_owned[mine].nonzero(), is_shared[mine].nonzero()]).flatten()
    return HeldTokens(unpadded, Placement(owned, position[mine[is_shared[mine]]]), Rows(rows))


@dataclass(frozen=True)
class AttentionSetup:
    """All that a plan depends on but the tokens. It can be hashed, so that a model's layers share one plan."""

    heads: int
    kv_heads: int
    dim: int
    element_size: int
    hardware: Hardware
    rank: int
    nodes: tuple[int, ...]
    strategy: str
    head_degree: int | None
    head_chunks: int | None

    @classmethod
    def of(
        cls, q: Tensor, k: Tensor, group: Group, strategy: str, head_degree: int | None, head_chunks: int | None = None
    ) -> "AttentionSetup":
        """`q` and `k` are `[..., heads, dim]`."""
        shape = q.shape[-2], k.shape[-2], q.shape[-1], q.element_size()
        hardware = CPU if q.device.type == "cpu" else ACCELERATOR
        return cls(*shape, hardware, group.rank, group.nodes, strategy, head_degree, head_chunks)


@dataclass(frozen=True)
class HeldPlan:
    plan: Plan
    queries: HeldTokens
    keys: HeldTokens


_announced: set[tuple[AttentionSetup, Layout]] = set()


def plan_as_held(mask: Ranges, queries: HeldTokens, keys: HeldTokens, setup: AttentionSetup) -> HeldPlan:
    """Picks the layout for tokens that cannot be moved. Keys with one holder are whole on every rank."""
    if len(keys.placement.owned) == 1:
        mine = Placement((queries.placement.owned[setup.rank],), queries.placement.shared)
        return HeldPlan(make_plan(mask, mine, keys.placement, Layout(1, 1), 0), queries, keys)

    shape, fixed = (setup.heads, setup.kv_heads, setup.dim, setup.element_size), (queries.placement, keys.placement)
    workload = Workload([(mask, 1.0)], *shape, setup.nodes, setup.hardware, fixed)
    estimates = rank_layouts(workload, setup.strategy, setup.head_degree, setup.head_chunks)
    layout = estimates[0].layout
    if setup.rank == 0 and (setup, layout) not in _announced:
        _announced.add((setup, layout))
        logger.info("attention with strategy=%r uses %s", setup.strategy, explain(estimates))
    return HeldPlan(make_plan(mask, *fixed, layout, setup.rank, nodes=setup.nodes), queries, keys)
