"""Which rank holds which tokens."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from sp_train.layout.assignment import assign
from sp_train.layout.ranges import Ranges

BALANCED = 1.01  # busiest shard over the mean; past this, finer pieces cost more in kernel calls than they win
MOST_PIECES = 128  # per shard
SMALLEST_PIECE = 16  # tokens


@dataclass(frozen=True)
class Layout:
    """A group as a grid. Rank `s * head_degree + u` computes part `u` of the heads for shard `s` of the sequence.

    The ranks of a shard run Ulysses among themselves. The shards exchange their keys, in one step or in a ring.
    """

    head_degree: int
    sequence_degree: int
    fetch: Literal["allgather", "ring"] = "allgather"
    head_chunks: int = 1
    overlap: bool = True  # whether a chunk of heads travels while the one before is computed, which takes more memory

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

    @cached_property
    def counts(self) -> list[int]:
        return [len(positions) for positions in self.owned]

    def shards(self, layout: Layout) -> list[Tensor]:
        """Each shard's own rows, in the order in which its ranks hold them after the all-to-all of Ulysses."""
        degree = layout.head_degree
        return [torch.cat(self.owned[start : start + degree]) for start in range(0, layout.size, degree)]


def place(work: Tensor, layout: Layout) -> Placement:
    """Equally many tokens on every rank, and equally much attention `work` (per token) on every shard."""
    shards = balance(work, layout.sequence_degree)
    return Placement(tuple(part for shard in shards for part in shard.tensor_split(layout.head_degree)))


def balance(work: Tensor, shards: int) -> list[Tensor]:
    """Cuts the sequence into equal pieces and assigns them to the shards, in as few pieces as balance it.

    One piece a shard is contiguous placement, which suits windows and short documents. Two, on one causal document,
    is head-and-tail (zigzag) placement. Long-tailed packed documents take more.
    """
    tokens = len(work)
    done = torch.cat([work.new_zeros(1), work.cumsum(0)])
    attempts = []
    each = 1
    while each <= 2 or (each <= MOST_PIECES and shards * each * SMALLEST_PIECE <= tokens):
        edges = torch.arange(shards * each + 1) * tokens // (shards * each)
        costs = done[edges].diff()
        shard_of = torch.tensor(assign(costs.tolist(), shards, capacity=each))
        busiest = costs.new_zeros(shards).index_add_(0, shard_of, costs).max().item()
        attempts.append((busiest, Ranges(edges[:-1], edges[1:]), shard_of))
        if busiest * shards <= BALANCED * done[-1].item():
            break
        each *= 2
    _, pieces, shard_of = min(attempts, key=lambda attempt: attempt[0])
    by_shard = shard_of.argsort(stable=True).view(shards, -1)
    return [pieces[own].flatten() for own in by_shard[by_shard[:, 0].argsort()]]
