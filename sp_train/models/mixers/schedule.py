"""The order in which a recurrence runs a forest: a branch starts from its parent's last state.

The tokens are cut into *segments*: at each document's start, at each fork, and wherever one kernel call would grow too
long. Segments that do not wait for each other form a *level*, which takes one kernel call, or a few. All leaves run
last and together, so a tree takes as many levels as it is deep.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sp_train.batch.order import TokenOrder
from sp_train.layout.ranges import Ranges
from sp_train.layout.rows import Rows

BUCKETS_PER_DOUBLING = 4  # of the length, so that padding adds less than a fifth


class Segment(NamedTuple):
    """The slots from `first` to `last`. A state is known by the slot after which it stands."""

    first: int
    last: int
    parent: int  # the slot whose state it starts from, or -1 for zeros

    @property
    def length(self) -> int:
        return self.last + 1 - self.first


@dataclass(frozen=True)
class Buckets:
    """A level as a few padded batches, for a kernel that cannot keep segments apart within one row."""

    segments: list[list[Segment]]  # the rows of each batch
    lengths: list[int]  # of each batch's rows
    padded: Rows  # the token for each entry of all batches, end to end
    real: Rows  # each token's entry

    def split(self, tokens: Tensor) -> list[Tensor]:
        """From `[tokens, ...]` to each batch's `[segments, length, ...]`."""
        sizes = [len(rows) * length for rows, length in zip(self.segments, self.lengths, strict=True)]
        parts = self.padded.take(tokens).split(sizes)
        return [part.unflatten(0, (-1, length)) for part, length in zip(parts, self.lengths, strict=True)]

    def join(self, batches: list[Tensor]) -> Tensor:
        return self.real.take(torch.cat([batch.flatten(0, 1) for batch in batches]))


@dataclass(frozen=True)
class Level:
    """Segments that lie end to end. Either all of them have a parent, or none has."""

    segments: list[Segment]
    needs_ends: bool  # whether anything goes on from their last states

    @property
    def has_states(self) -> bool:
        return self.needs_ends or self.segments[0].parent >= 0

    @cached_property
    def cu_seqlens(self) -> Rows:
        return Rows(torch.tensor([0, *accumulate(segment.length for segment in self.segments)]))

    @cached_property
    def segment_of_token(self) -> Rows:
        return Rows(torch.repeat_interleave(self.cu_seqlens.index.diff()).int())

    @cached_property
    def buckets(self) -> Buckets:
        """Padding behind a segment cannot reach its output, but would change its last state."""
        cu_seqlens = self.cu_seqlens.index
        lengths = cu_seqlens.diff()
        bucket_of = lengths if self.needs_ends else (BUCKETS_PER_DOUBLING * lengths.double().log2()).long()
        segments, widths, padded, offset = [], [], [], 0
        first_entries = torch.empty_like(lengths)
        for bucket in bucket_of.unique():
            members = (bucket_of == bucket).nonzero().flatten()
            width = int(lengths[members].max())
            columns = torch.arange(width).minimum(lengths[members, None] - 1)  # the last token serves as padding
            segments.append([self.segments[index] for index in members.tolist()])
            widths.append(width)
            padded.append((cu_seqlens[members, None] + columns).flatten())
            first_entries[members] = offset + width * torch.arange(len(members))
            offset += columns.numel()
        real = Ranges(first_entries, first_entries + lengths).flatten()
        return Buckets(segments, widths, Rows(torch.cat(padded)), Rows(real))


@dataclass(frozen=True)
class Schedule:
    levels: list[Level]
    from_ranks: Rows  # from the ranks' rows end to end to the levels' tokens end to end
    to_ranks: Rows
    tips: list[int]  # the slots whose states a later chunk of the prompt, or decoding, goes on from

    @property
    def sizes(self) -> list[int]:
        return [int(level.cu_seqlens.index[-1]) for level in self.levels]


def plan_schedule(order: TokenOrder, chunk_size: int, most_chunks: int) -> Schedule:
    """No level has more than `most_chunks` chunks of `chunk_size` tokens. Each segment begins a chunk."""
    tips = order.forest.tips(order.slots.stop).tolist() if order.in_prompt else []
    segments = list(_segments(order, tips, chunk_size * most_chunks))
    heights: dict[int, int] = {}  # by a state: the longest chain of segments that waits for it
    for segment in reversed(segments):
        heights[segment.parent] = max(heights.get(segment.parent, 0), heights.get(segment.last, 0) + 1)
    needed = {*heights, *tips}

    def turn(segment: Segment) -> tuple[int, bool, bool]:
        return -heights.get(segment.last, 0), segment.parent >= 0, segment.last in needed

    segments.sort(key=turn)
    levels = [
        Level(part, needs_ends)
        for (*_, needs_ends), alike in groupby(segments, turn)
        for part in _within_limit(alike, chunk_size, most_chunks)
    ]
    first, last, _ = torch.tensor(segments, dtype=torch.int64).view(-1, 3).T - order.slots.start
    from_ranks = order.by_slot.index[Ranges(first, last + 1).flatten()]
    return Schedule(levels, Rows(from_ranks), Rows(from_ranks.argsort()), tips)


def _segments(order: TokenOrder, tips: list[int], longest: int) -> Iterator[Segment]:
    start, stop, parent = order.slots.start, order.slots.stop, order.forest.parent
    branches = start + (parent[start:stop] != torch.arange(start, stop) - 1).nonzero().flatten()
    forks = [*parent[branches].tolist(), *tips]
    edges = sorted({start, stop, *branches.tolist(), *(fork + 1 for fork in forks if fork >= start)})
    edges = [*(cut for lo, hi in pairwise(edges) for cut in range(lo, hi, longest)), stop]
    for (lo, hi), before in zip(pairwise(edges), parent[edges[:-1]].tolist(), strict=True):
        yield Segment(lo, hi - 1, before)


def _within_limit(segments: Iterator[Segment], chunk_size: int, most_chunks: int) -> Iterator[list[Segment]]:
    part: list[Segment] = []
    room = most_chunks
    for segment in segments:
        chunks = -(-segment.length // chunk_size)
        if chunks > room:
            yield part
            part, room = [], most_chunks
        part.append(segment)
        room -= chunks
    yield part
