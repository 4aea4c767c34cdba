"""The way that keys take from shard to shard: the one that sends the least between nodes."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from sp_train.layout.placement import Layout

WORTH_RELAYING = 1.1  # relayed gradients travel in fp32, so a neighbour ring has to save more than a little


class Route(Enum):
    ALL_TO_ALL = "one uneven all-to-all, of the keys that each shard sees"
    ALL_GATHER = "one native all-gather, of all keys"
    DIRECT = "a step for each distance, in which the keys that a shard sees come straight from their owner"
    NEIGHBOURS = "a ring in which each shard passes all keys on to the next"


class Load(NamedTuple):
    """The rows on the busiest link of each kind."""

    received: float = 0  # by a rank
    leaving_rank: float = 0  # for other nodes
    leaving_node: float = 0


def choose_route(wanted: Tensor, held: Sequence[int], layout: Layout, nodes: Sequence[int]) -> tuple[Route, Load]:
    """`wanted[owner, reader]` counts the keys that a shard sees of the `held[owner]` of another."""
    shards, degree = layout.sequence_degree, layout.head_degree
    peers = [nodes[start::degree] for start in range(degree)]
    direct = link_load(wanted, peers)
    # Only a whole group has a communicator. Beside Ulysses, the ring that an all-gather would run is spelled out.
    if layout.fetch == "allgather" and degree == 1:
        received = (shards - 1) * max(held)
        native = link_load(_to_next([received] * shards), peers)
        if (native.leaving_node, shards * received) <= (direct.leaving_node, int(wanted.sum())):
            # The back end runs several rings at once, which share out a node's network cards.
            return Route.ALL_GATHER, native._replace(leaving_rank=native.leaving_node * len(set(nodes)) / shards)
    elif direct.leaving_node:
        relayed = link_load(_to_next([sum(held) - count for count in (*held[1:], held[0])]), peers)
        if WORTH_RELAYING * relayed.leaving_node < direct.leaving_node:
            return Route.NEIGHBOURS, relayed
    return Route.ALL_TO_ALL if layout.fetch == "allgather" else Route.DIRECT, direct


def link_load(moved: Tensor, peers: Sequence[Sequence[int]]) -> Load:
    """The load when `moved[sender, receiver]` rows travel within each set of `peers`, given by their ranks' nodes."""
    received = float(moved.sum(0).max())
    if all(len(set(nodes)) == 1 for nodes in peers):
        return Load(received)
    node = torch.tensor(peers)
    leaving = (moved * (node[:, :, None] != node[:, None, :])).sum(2)
    by_node = leaving.new_zeros(int(node.max()) + 1).index_add_(0, node.flatten(), leaving.flatten())
    return Load(received, float(leaving.max()), float(by_node.max()))


def _to_next(counts: list[int]) -> Tensor:
    return torch.tensor(counts).diag().roll(1, dims=1)
