"""The geometry of one segment's mask, for kernels that work tile by tile."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sp_train.layout.segments import Segments


def length(span: slice) -> int:
    return span.stop - span.start


def split(span: slice, size: int) -> Iterator[slice]:
    for start in range(span.start, span.stop, size):
        yield slice(start, min(start + size, span.stop))


@dataclass(frozen=True)
class Band:
    """A rectangle of scores in which query `i` sees key `j` when `low <= j - i <= high`. All are rows of the call."""

    queries: slice
    keys: slice
    low: int
    high: int

    @property
    def cut_left(self) -> bool:
        """Whether the last query misses the first key."""
        return self.keys.start - (self.queries.stop - 1) < self.low

    @property
    def cut_right(self) -> bool:
        """Whether the first query misses the last key."""
        return (self.keys.stop - 1) - self.queries.start > self.high

    def of_queries(self, queries: slice) -> "Band":
        """These queries, with only the keys that some of them see."""
        keys = slice(max(self.keys.start, queries.start + self.low), min(self.keys.stop, queries.stop + self.high))
        return Band(queries, keys, self.low, self.high)

    def of_keys(self, keys: slice) -> "Band":
        """These keys, with only the queries that see some of them."""
        queries = slice(max(self.queries.start, keys.start - self.high), min(self.queries.stop, keys.stop - self.low))
        return Band(queries, keys, self.low, self.high)

    def tiles(self, size: int) -> Iterator["Band"]:
        """Bands of at most `size` queries and keys that cover what is seen, and in which every query sees a key."""
        for queries in split(self.queries, size):
            strip = self.of_queries(queries)
            yield from (strip.of_keys(keys) for keys in split(strip.keys, size))

    def as_segments(self) -> Segments:
        """The mask of a call on these rows alone."""
        diagonal = self.keys.stop - self.queries.stop
        left = diagonal - self.low if self.cut_left else None
        right = self.high - diagonal if self.cut_right else None
        return Segments((0, length(self.queries)), (0, length(self.keys)), left, right)

    def hidden(self, device: torch.device) -> Tensor:
        """`[queries, keys]`, true where the query does not see the key."""
        shift = self.keys.start - self.queries.start
        seen = torch.ones(length(self.queries), length(self.keys), dtype=torch.bool, device=device)
        return seen.tril_(self.high - shift).triu_(self.low - shift).logical_not_()


def bands(segments: Segments) -> Iterator[Band]:
    """One band for each segment, without the keys that none of its queries see."""
    for queries, keys in segments.spans():
        diagonal, reach = keys.stop - queries.stop, length(queries) + length(keys)
        left, right = (reach if bound is None else min(bound, reach) for bound in (segments.left, segments.right))
        yield Band(queries, keys, diagonal - left, diagonal + right).of_queries(queries)


def window(segments: Segments) -> tuple[int | None, int | None]:
    """`(left, right)`, with None for a bound that hides nothing. Causal stays `(None, 0)`."""
    left, right = segments.left, segments.right
    return (
        None if left is None or left >= segments.max_k - 1 else left,
        None if right is None or right >= max(segments.max_q - 1, 1) else right,
    )
