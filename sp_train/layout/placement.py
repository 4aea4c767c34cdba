"""Which rank holds which tokens."""

import heapq
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from sp_train.layout.ranges import Ranges

BALANCED = 1.01  # busiest shard over the mean; past this, finer pieces cost more in kernel calls than they win
MOST_PIECES = 128  # per shard
SMALLEST_PIECE = 16  # tokens


@dataclass(frozen=True)
class Layout:
    """A group as a grid. Rank `s * head_degree + u` computes part `u` of the heads for shard `s` of the sequence.

    The ranks of a shard trade tokens for heads (Ulysses). The shards fetch each other's keys, in one step or in a ring.
    """

    head_degree: int
    sequence_degree: int
    fetch: Literal["allgather", "ring"] = "allgather"
    head_chunks: int = 1

    @property
    def size(self) -> int:
        return self.head_degree * self.sequence_degree

    def __str__(self) -> str:
        parts = [f"ulysses {self.head_degree}"] if self.head_degree > 1 or self.size == 1 else []
        parts += [f"{self.fetch} {self.sequence_degree}"] if self.sequence_degree > 1 else []
        return " x ".join(parts)


@dataclass(frozen=True)
class Placement:
    """The position in the whole sequence of each rank's rows: its own, and then those that every rank holds."""

    owned: tuple[Tensor, ...]
    shared: Tensor = torch.empty(0, dtype=torch.int64)  # noqa: RUF009

    @property
    def counts(self) -> list[int]:
        return [len(positions) for positions in self.owned]

    def shards(self, layout: Layout) -> list[Tensor]:
        """Each shard's own rows, in the order in which its ranks hold them after trading tokens for heads."""
        degree = layout.head_degree
        return [torch.cat(self.owned[start : start + degree]) for start in range(0, layout.size, degree)]


def place(work: Tensor, layout: Layout) -> Placement:
    """Equally many tokens on every rank, and equally much attention `work` (per token) on every shard."""
    shards = balance(work, layout.sequence_degree)
    return Placement(tuple(part for shard in shards for part in shard.tensor_split(layout.head_degree)))


def balance(work: Tensor, shards: int) -> list[Tensor]:
    """Cuts the sequence into equal pieces and deals them out, in as few pieces as balance the work.

    One piece a shard is contiguous placement, which suits windows and short documents. Two, on one causal document,
    is head-and-tail (zigzag) placement. Long-tailed packed documents take more.
    """
    tokens = len(work)
    done = torch.cat([work.new_zeros(1), work.cumsum(0)])
    deals = []
    each = 1
    while each <= 2 or (each <= MOST_PIECES and shards * each * SMALLEST_PIECE <= tokens):
        cuts = torch.arange(shards * each + 1) * tokens // (shards * each)
        busiest, hands = _deal(done[cuts].diff().tolist(), shards)
        deals.append((busiest, each, Ranges(cuts[:-1], cuts[1:]), hands))
        if busiest * shards <= BALANCED * done[-1].item():
            break
        each *= 2
    _, _, pieces, hands = min(deals, key=lambda deal: deal[:2])
    return [pieces[torch.tensor(hand)].flatten() for hand in hands]


def _deal(costs: list[float], shards: int) -> tuple[float, list[list[int]]]:
    """The dearest piece goes to the least busy shard that still has room. Returns the highest load, and the hands."""
    hands: list[list[int]] = [[] for _ in range(shards)]
    loads = [(0.0, shard) for shard in range(shards)]
    busiest = 0.0
    for piece in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, shard = heapq.heappop(loads)
        hands[shard].append(piece)
        busiest = max(busiest, load + costs[piece])
        if len(hands[shard]) * shards < len(costs):
            heapq.heappush(loads, (load + costs[piece], shard))
    return busiest, sorted(sorted(hand) for hand in hands)
