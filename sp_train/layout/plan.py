"""The plan: all that one rank sends, receives and computes for one mask. It is made once and serves every layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sp_train.layout.calls import KernelCall, kernel_calls
from sp_train.layout.mask import Mask
from sp_train.layout.placement import Layout, Placement
from sp_train.layout.ranges import Ranges, sort
from sp_train.layout.rows import Rows


@dataclass(frozen=True)
class Block:
    """A buffer of keys, and the calls that attend to it."""

    keys: Tensor  # each row's position in the whole sequence
    calls: tuple[KernelCall, ...]


@dataclass(frozen=True)
class Fetch:
    """One step in which the shards trade keys: all-gather has one, a ring one per distance. Unseen keys stay home."""

    send: Rows  # of this shard's keys, for one shard after the other
    send_counts: list[int]  # per shard
    receive_counts: list[int]
    block: Block


@dataclass(frozen=True)
class Plan:
    layout: Layout
    rank: int
    queries: Placement
    keys: Placement
    shard_queries: Tensor  # each query row's position, once tokens have been traded for heads
    local: Block
    fetches: tuple[Fetch, ...]  # equally many on every rank

    @property
    def shard(self) -> int:
        return self.rank // self.layout.head_degree

    @property
    def head_rank(self) -> int:
        return self.rank % self.layout.head_degree


def make_plan(mask: Mask | Ranges, queries: Placement, keys: Placement, layout: Layout, rank: int) -> Plan:
    """Every rank can work this out alone, from the same arguments. `mask` is indexed by position."""
    shard, shards = rank // layout.head_degree, layout.sequence_degree
    q_shards, k_shards = queries.shards(layout), keys.shards(layout)
    my_queries = torch.cat([q_shards[shard], queries.shared])
    terms = Mask.of(mask).split_at_diagonal()

    def block(positions: Tensor) -> Block:
        return Block(positions, kernel_calls(terms, my_queries, positions))

    fetches = []
    if shards > 1:
        wanted = [mask[torch.cat([positions, queries.shared])].union() for positions in q_shards]
        k_sorted = [sort(positions) for positions in k_shards]
        counts = traffic(wanted, [positions for positions, _ in k_sorted])
        distance = (torch.arange(shards) - torch.arange(shards)[:, None]) % shards  # [owner, reader]
        steps = [distance == step for step in range(1, shards)] if layout.fetch == "ring" else [distance > 0]

        def rows(owner: int, reader: int) -> Tensor:
            positions, order = k_sorted[owner]
            return order[wanted[reader].among(positions).flatten()]

        nothing = torch.empty(0, dtype=torch.int64)
        for moved in (counts * step for step in steps):
            if moved.any():
                send, receive = moved[shard].tolist(), moved[:, shard].tolist()
                outgoing = [rows(shard, reader) for reader in range(shards) if send[reader]]
                incoming = [k_shards[owner][rows(owner, shard)] for owner in range(shards) if receive[owner]]
                arriving = block(torch.cat([nothing, *incoming]))
                fetches.append(Fetch(Rows(torch.cat([nothing, *outgoing])), send, receive, arriving))

    local = block(torch.cat([k_shards[shard], keys.shared]))
    return Plan(layout, rank, queries, keys, my_queries, local, tuple(fetches))


def traffic(wanted: list[Ranges], keys: list[Tensor]) -> Tensor:
    """`[owner, reader]`: how many of one shard's sorted `keys` lie in another's `wanted` ranges. The diagonal is 0."""
    joined = Ranges.cat(wanted)
    reader = torch.arange(len(wanted)).repeat_interleave(torch.tensor([len(ranges) for ranges in wanted]))
    found = torch.stack([joined.among(positions).work for positions in keys])
    return found.new_zeros(len(keys), len(wanted)).index_add_(1, reader, found).fill_diagonal_(0)
