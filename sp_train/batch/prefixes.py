"""Folds documents that begin alike into a tree, so that each shared token is run once.

The tree is laid out depth first. A document *runs* only the tokens past what it shares with the one before, and reads
its earlier ones from a few ranges of its ancestors' tokens. The largest subtree always comes first, directly behind
its parent, so those ranges number at most log2(documents), however deep the tree is.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sp_train.errors import UnsupportedModelError
from sp_train.layout.mask import Mask
from sp_train.layout.ranges import Ranges

SHORTEST_BRANCH = 16  # tokens from one fork to the next. A shorter run would cost more in kernel work than it saves.
LEAST_SAVING = 1 / 16  # of a batch's tokens


class _Span(NamedTuple):
    """A document's tokens from `lo` to `hi` are run at the positions from `position` on."""

    lo: int
    hi: int
    position: int


@dataclass(frozen=True)
class PrefixTree:
    """A *token* is one of the unpadded batch's, and a *position* numbers those that are run."""

    cu_seqlens: Tensor  # of the batch's documents
    token: Tensor  # [positions]: the token that is run there
    position: Tensor  # [tokens]: where it, or its equal, is run
    spans: Tensor  # [documents, terms, 3]: each document's own `_Span`, and then its ancestors' from the root on

    @property
    def saving(self) -> float:
        return 1 - len(self.token) / len(self.position)

    def mask(self, ranges: Ranges) -> Mask:
        """From a mask over the tokens to the same over the positions."""
        document = torch.searchsorted(self.cu_seqlens, self.token, right=True) - 1
        start = self.cu_seqlens[document]
        lo, hi = ranges.lo[self.token] - start, ranges.hi[self.token] - start
        terms = []
        for spans in self.spans.permute(1, 2, 0).contiguous():
            first, end, position = (column.index_select(0, document) for column in spans)
            position -= first
            terms.append(Ranges(lo.clamp(first, end).add_(position), hi.clamp(first, end).add_(position)))
        return Mask(tuple(terms))

    def check(self, ranges: Ranges) -> None:
        """Raises unless all copies of a token see the same keys."""
        for edge in (self.position[ranges.lo], self.position[ranges.hi - 1]):
            if not torch.equal(edge, edge[self.token][self.position]):
                raise UnsupportedModelError(
                    "Rows of this batch begin alike, but the model's mask shows their shared tokens different keys. "
                    "Set share_prefixes=False in sp_train.enable."
                )


def may_share(ids: Tensor, cu_seqlens: Tensor) -> bool:
    """A quick look at the unpadded `ids` alone, which is all that a batch with nothing to share pays for."""
    starts = cu_seqlens[:-1][cu_seqlens.diff() >= SHORTEST_BRANCH]
    if len(starts) < 2:
        return False
    beginnings = ids[starts[:, None] + torch.arange(SHORTEST_BRANCH)].numpy()
    if len({beginning.tobytes() for beginning in beginnings}) == len(starts):
        return False
    return _saves_enough(_share(ids[:, None], cu_seqlens, None), len(ids))


def find_tree(features: Tensor, cu_seqlens: Tensor, joined: Tensor | None = None) -> PrefixTree | None:
    """The tree of the documents, or None if it would save too little.

    `features` `[tokens, any]` holds all that a token's result depends on, apart from the tokens before it. No fork
    falls directly before a token that is `joined`, since the token before that one may see it.
    """
    shares = _share(features, cu_seqlens, joined)
    if not _saves_enough(shares, len(features)):
        return None
    edges, paths, runs = cu_seqlens.tolist(), {}, []
    position = torch.empty(len(features), dtype=torch.int64)
    path: list[_Span] = []
    count = 0
    for document, shared in shares:
        start, end = edges[document], edges[document + 1]
        own = _Span(shared, end - start, count)
        ancestors = [span._replace(hi=min(span.hi, shared)) for span in path if span.lo < shared]
        path, paths[document] = [*ancestors, own], [own, *ancestors]
        for lo, hi, first in path:
            torch.arange(first, first + hi - lo, out=position[start + lo : start + hi])
        runs.append(torch.arange(start + shared, end))
        count += len(runs[-1])
    terms = max(map(len, paths.values()))
    spans = [paths[document] + [_Span(0, 0, 0)] * (terms - len(paths[document])) for document in sorted(paths)]
    return PrefixTree(cu_seqlens, torch.cat(runs), position, torch.tensor(spans))


def _saves_enough(shares: list[tuple[int, int]], tokens: int) -> bool:
    return sum(shared for _, shared in shares) >= max(LEAST_SAVING * tokens, 1)


def _share(features: Tensor, cu_seqlens: Tensor, joined: Tensor | None) -> list[tuple[int, int]]:
    """The documents in depth-first order, each with how many tokens it takes from the one before."""
    borders = list(pairwise(cu_seqlens.tolist()))
    documents = [features[start:end] for start, end in borders]
    order = sorted(range(len(documents)), key=lambda index: documents[index].numpy().tobytes())
    common = [_common_length(documents[first], documents[second]) for first, second in pairwise(order)]
    if joined is not None:
        block_start = torch.arange(len(joined)).masked_fill(joined, 0).cummax(0).values
        for index, pair in enumerate(pairwise(order)):
            forks = [(start, start + common[index], end) for start, end in (borders[document] for document in pair)]
            allowed = [max(int(block_start[fork]) - start, 0) for start, fork, end in forks if fork < end]
            common[index] = min([common[index], *allowed])
    return [(order[index], shared) for index, shared in _depth_first(common)]


def _common_length(first: Tensor, second: Tensor) -> int:
    length = min(len(first), len(second))
    differs = (first[:length].numpy() != second[:length].numpy()).ravel()  # NumPy's argmax stops at the first
    return int(differs.argmax()) // first.shape[1] if differs.any() else length


def _depth_first(common: list[int]) -> Iterator[tuple[int, int]]:
    """Walks the trie of sorted documents, where `common[i]` is what document `i` has in common with the next."""
    # A subtree: its documents from `lo` to `hi`, the depth of the fork above it, and what its first document takes.
    waiting = [(0, len(common) + 1, 0, 0)]
    while waiting:
        lo, hi, depth, taken = waiting.pop()
        if hi - lo == 1:
            yield lo, taken
            continue
        fork = min(common[lo : hi - 1])
        if fork - depth >= SHORTEST_BRANCH:
            depth = fork
        edges = [lo, *(index + 1 for index in range(lo, hi - 1) if common[index] == fork), hi]
        largest, *others = sorted(pairwise(edges), key=lambda child: child[0] - child[1])
        waiting += [(*child, depth, depth) for child in reversed(others)]
        waiting.append((*largest, depth, taken))
