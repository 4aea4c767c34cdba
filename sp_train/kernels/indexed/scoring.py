"""Each query's best keys, by an indexer's score: the weighted sum over its heads of `relu(q . k)`.

It runs by tiles of queries, so no tensor is tokens by tokens.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sp_train.kernels.indexed.contract import IndexedKernel, rectangles
from sp_train.kernels.indexed.fused import cannot_launch, fused_scores
from sp_train.kernels.indexed.select import TRITON, IndexedKind, passes
from sp_train.layout.mask import Mask
from sp_train.layout.ranges import Ranges
from sp_train.layout.rows import Rows

TopK = Callable[
    [Tensor, int], Tensor
]  # (scores, k) -> the columns of the k best in each row, and -1 for a score of -inf


class Candidates:
    """The keys among which each query may choose. It is planned on the host, once for all layers."""

    def __init__(self, mask: Mask) -> None:
        lo, hi = (torch.stack(edges, 1) for edges in zip(*((term.lo, term.hi) for term in mask.terms), strict=True))
        last = hi.amax(1)
        self.spans = Ranges(torch.where(lo < hi, lo, last[:, None]).amin(1), last)
        self.most = int(mask.work.max()) if len(mask) else 0
        self._bounds, self._terms = Rows(torch.stack([lo, hi], 2).flatten().int()), len(mask.terms)
        self._tiles: dict[int, list[tuple[slice, slice]]] = {}

    def bounds(self, device: torch.device) -> Tensor:
        """`[queries, terms, 2]`: where each of a query's ranges starts and ends."""
        return self._bounds.on(device).view(-1, self._terms, 2)

    def tiles(self, area: int) -> list[tuple[slice, slice]]:
        if area not in self._tiles:
            self._tiles[area] = [(rows, keys) for rows, keys in rectangles(self.spans, area) if keys.stop > keys.start]
        return self._tiles[area]


def best_keys(
    q: Tensor, k: Tensor, weights: Tensor, candidates: Candidates, count: int, top: TopK, tile_values: int
) -> Tensor:
    """`[queries, at most count]`, int32 rows of `k` in any order, and -1 where a query has fewer candidates.

    q is `[queries, heads, dim]`, k `[keys, dim]` in the same dtype, and `weights` `[queries, heads]` in fp32.
    """
    q, k, weights, bounds = q.contiguous(), k.contiguous(), weights.contiguous(), candidates.bounds(q.device)
    best = q.new_full((len(q), max(min(count, candidates.most), 1)), -1, dtype=torch.int32)
    kind = IndexedKind(q.device, q.dtype, heads=q.shape[1], kv_heads=1, dim=q.shape[2], width=q.shape[2])
    fused = not cannot_launch(q) and (q.is_meta or passes(check_scores, TRITON, kind))
    score: Callable[..., Tensor] = fused_scores if fused else plain_scores
    for rows, keys in candidates.tiles(tile_values if fused else tile_values // q.shape[1]):
        scores = score(q[rows], k[keys], weights[rows], bounds[rows], keys.start)
        chosen = top(scores, min(best.shape[1], scores.shape[1]))
        best[rows, : chosen.shape[1]] = torch.where(chosen < 0, chosen, chosen + keys.start) if keys.start else chosen
    return best


def plain_scores(q: Tensor, k: Tensor, weights: Tensor, bounds: Tensor, first_key: int) -> Tensor:
    """`[queries, keys]` in fp32, and -inf outside a query's `bounds`. `k` begins at the key numbered `first_key`."""
    scores = (weights[:, None] @ (q.float() @ k.float().T).relu_()).squeeze(1)
    keys = torch.arange(first_key, first_key + len(k), device=k.device)
    return scores.masked_fill_(((keys < bounds[..., :1]) | (keys >= bounds[..., 1:])).all(1), -math.inf)


def check_scores(kernel: IndexedKernel, kind: IndexedKind) -> None:
    """Raises unless it agrees with PyTorch on the host: on ragged blocks, on two ranges, and on a hidden block."""
    (device, dtype, heads, _, dim, *_), generator = kind, torch.Generator().manual_seed(0)
    q, k, weights = (torch.randn(size, generator=generator) for size in ((75, heads, dim), (301, dim), (75, heads)))
    ends = torch.arange(75, dtype=torch.int32)
    bounds = torch.stack([ends * 0 + 265, ends + 233, ends * 0 + 7, ends.clamp(min=7)], 1).view(-1, 2, 2)
    inputs = q.to(dtype), k.to(dtype), weights, bounds
    got = fused_scores(*(x.to(device) for x in inputs), 7).cpu()
    torch.testing.assert_close(got, plain_scores(*inputs, 7), rtol=1e-4, atol=1e-4 * math.sqrt(heads * dim))
