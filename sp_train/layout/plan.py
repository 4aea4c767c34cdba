"""The plan: all that one rank sends, receives and computes for one mask. It is made once and serves every layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sp_train.layout.calls import KernelCall, kernel_calls
from sp_train.layout.mask import Mask
from sp_train.layout.placement import Layout, Placement
from sp_train.layout.ranges import Ranges, sort
from sp_train.layout.routes import Route, choose_route
from sp_train.layout.rows import Rows
from sp_train.profiling import stage

UNUSED = -1  # the position of a row that no query may read


@dataclass(frozen=True)
class Block:
    """A buffer of keys, and the calls that attend to it."""

    keys: Tensor  # each row's position in the whole sequence
    calls: tuple[KernelCall, ...]


@dataclass(frozen=True)
class Fetch:
    """One step of the KV exchange: all-gather has one, and a ring one for each other shard."""

    block: Block  # that arrives
    send: Rows | None  # of this shard's keys, reader after reader. None passes on the block that came last.
    distance: int = 0  # in a ring: how many shards further on the reader is
    split_sizes: tuple[list[int], list[int]] | None = None  # in an all-to-all: the rows to and from each shard


@dataclass(frozen=True)
class Plan:
    layout: Layout
    rank: int
    queries: Placement
    keys: Placement
    shard_queries: Tensor  # each query row's position, after the all-to-all of Ulysses
    local: Block
    route: Route
    fetches: tuple[Fetch, ...]  # equally many on every rank

    @property
    def blocks(self) -> list[Block]:
        """In the order in which they are computed."""
        return [self.local, *(fetch.block for fetch in self.fetches)]

    @property
    def shard(self) -> int:
        return self.rank // self.layout.head_degree

    @property
    def head_rank(self) -> int:
        return self.rank % self.layout.head_degree


def make_plan(
    mask: Mask | Ranges,
    queries: Placement,
    keys: Placement,
    layout: Layout,
    rank: int,
    nodes: Sequence[int] | None = None,
) -> Plan:
    """Every rank can work this out alone, from the same arguments.

    `mask` is indexed by position. `nodes` holds each rank's node, and by default all are in one.
    """
    with stage("plan"):
        planner = _Planner(mask, queries, keys, layout, rank // layout.head_degree)
        route, fetches = planner.fetches(nodes or [0] * layout.size)
        local = planner.block(torch.cat([planner.keys[planner.shard], keys.shared]))
        return Plan(layout, rank, queries, keys, planner.queries[planner.shard], local, route, tuple(fetches))


def traffic(wanted: list[Ranges], keys: list[Tensor]) -> Tensor:
    """`[owner, reader]`: how many of one shard's sorted `keys` lie in another's `wanted` ranges. The diagonal is 0."""
    joined = Ranges.cat(wanted)
    reader = torch.arange(len(wanted)).repeat_interleave(torch.tensor([len(ranges) for ranges in wanted]))
    found = torch.stack([joined.among(positions).work for positions in keys])
    return found.new_zeros(len(keys), len(wanted)).index_add_(1, reader, found).fill_diagonal_(0)


class _Planner:
    def __init__(self, mask: Mask | Ranges, queries: Placement, keys: Placement, layout: Layout, shard: int) -> None:
        self.mask, self.layout, self.shard, self.shards = mask, layout, shard, layout.sequence_degree
        self.terms = Mask.of(mask).split_at_diagonal()
        self.queries = [torch.cat([own, queries.shared]) for own in queries.shards(layout)]
        self.keys = keys.shards(layout)

    def block(self, keys: Tensor) -> Block:
        return Block(keys, kernel_calls(self.terms, self.queries[self.shard], keys))

    def fetches(self, nodes: Sequence[int]) -> tuple[Route, Iterator[Fetch]]:
        if self.shards == 1:
            return Route.DIRECT, iter(())
        self.wanted = [self.mask[positions].union() for positions in self.queries]
        self.sorted_keys = [sort(positions) for positions in self.keys]
        counts = traffic(self.wanted, [positions for positions, _ in self.sorted_keys])
        if not counts.any():
            return Route.DIRECT, iter(())
        route, _ = choose_route(counts, [len(keys) for keys in self.keys], self.layout, nodes)
        if route is Route.ALL_TO_ALL:
            return route, self._all_to_all(counts)
        if route is Route.DIRECT:
            return route, self._direct(counts)
        return route, self._all_gather() if route is Route.ALL_GATHER else self._neighbours()

    def _seen(self, owner: int, reader: int) -> Tensor:
        """The rows of the owner's keys that the reader sees."""
        positions, order = self.sorted_keys[owner]
        return order[self.wanted[reader].among(positions).flatten()]

    def _all_to_all(self, counts: Tensor) -> Iterator[Fetch]:
        others = [shard for shard in range(self.shards) if shard != self.shard]
        outgoing = torch.cat([self._seen(self.shard, reader) for reader in others])
        incoming = torch.cat([self.keys[owner][self._seen(owner, self.shard)] for owner in others])
        split_sizes = counts[self.shard].tolist(), counts[:, self.shard].tolist()
        yield Fetch(self.block(incoming), Rows(outgoing), split_sizes=split_sizes)

    def _direct(self, counts: Tensor) -> Iterator[Fetch]:
        owners, readers = counts.nonzero().unbind(1)
        for distance in ((readers - owners) % self.shards).unique().tolist():
            reader, owner = (self.shard + distance) % self.shards, (self.shard - distance) % self.shards
            incoming = self.keys[owner][self._seen(owner, self.shard)]
            yield Fetch(self.block(incoming), Rows(self._seen(self.shard, reader)), distance)

    def _all_gather(self) -> Iterator[Fetch]:
        gathered = torch.nn.utils.rnn.pad_sequence(self.keys, batch_first=True, padding_value=UNUSED)
        gathered[self.shard] = UNUSED  # they are the local block
        yield Fetch(self.block(gathered.flatten()), Rows(range(len(self.keys[self.shard]))))

    def _neighbours(self) -> Iterator[Fetch]:
        own = Rows(range(len(self.keys[self.shard])))
        for step in range(1, self.shards):
            yield Fetch(self.block(self.keys[self.shard - step]), own if step == 1 else None, distance=1)
