"""The contract of a kernel for indexed attention."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sp_train.kernels.contract import Scores
from sp_train.layout.ranges import Ranges


@dataclass(frozen=True)
class Selection:
    """The keys that each query has chosen."""

    indices: Tensor  # [queries, budget], int32 rows of the keys, none of them twice. A negative one names no key.
    spans: Ranges  # on the host: a range of the keys that holds all of each query's
    tile_values: int  # about how many values the largest temporary tensor may hold

    def __getitem__(self, queries: slice) -> "Selection":
        return replace(self, indices=self.indices[queries], spans=self.spans[queries])


class IndexedKernel(ABC):
    """q is `[queries, heads, dim]` and kv `[keys, kv_heads, width]`. Both are contiguous, and neither is empty.

    A row of kv is a key of `dim` features and then its value. If `width` is `dim`, it is a latent, which serves as
    both. `lse` is `[queries, heads]`, in fp32 (fp64 for fp64 inputs). A query with no keys has `out = 0` and
    `lse = -inf`. Kernels are called outside autograd and autocast.
    """

    name: str

    def refuses(self, q: Tensor, scores: Scores) -> str | None:
        """Why this kernel cannot serve such a call, or None."""
        return None

    def pairs(self, q: Tensor, selection: Selection) -> int:
        """How many pairs of a query and a key it computes. Its time is taken to grow with that."""
        return selection.indices.numel()

    @abstractmethod
    def forward(self, q: Tensor, kv: Tensor, selection: Selection, scores: Scores) -> tuple[Tensor, Tensor]:
        """Returns `(out, lse)`, `out` in q's dtype."""

    @abstractmethod
    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        kv: Tensor,
        out: Tensor,
        lse: Tensor,
        dkv: Tensor,
        selection: Selection,
        scores: Scores,
    ) -> Tensor:
        """Returns `dq`, and adds to `dkv`, which has `lse`'s dtype. `lse` is finite, and may count other keys too."""


def value_dim(q: Tensor, kv: Tensor) -> int:
    return kv.shape[2] - q.shape[2] or q.shape[2]


def rectangles(spans: Ranges, area: int) -> Iterator[tuple[slice, slice]]:
    """Runs of queries, each with one range that holds all their spans. Only a single query may exceed the `area`."""
    start = 0
    while start < len(spans):
        ahead = spans[start : start + area // max(int(spans.hi[start] - spans.lo[start]), 1) + 1]
        lo, hi = ahead.lo.cummin(0).values, ahead.hi.cummax(0).values
        count = max(int(((hi - lo) * torch.arange(1, len(lo) + 1, device="cpu") <= area).sum()), 1)
        yield slice(start, start + count), slice(int(lo[count - 1]), int(hi[count - 1]))
        start += count
