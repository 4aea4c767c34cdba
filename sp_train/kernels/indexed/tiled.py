"""Indexed attention from PyTorch's batched products, by tiles of queries, on any device.

The two kernels differ only in what a tile multiplies: each query's own keys, gathered, or all keys of a range, masked.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from sp_train.kernels.contract import Scores, deterministic
from sp_train.kernels.indexed.contract import IndexedKernel, Selection, rectangles, value_dim
from sp_train.kernels.shapes import precise


class _Tile(ABC):
    """Some queries and their keys, laid out for a batched product."""

    rows: slice  # of the queries
    kv: Tensor  # [batch..., keys, width]

    @abstractmethod
    def fold(self, x: Tensor) -> Tensor:
        """This tile's rows of `[queries, heads, any]`, as `[batch..., rows, any]`."""

    @abstractmethod
    def unfold(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def hide(self, logits: Tensor) -> None:
        """Sets those of `[batch..., rows, keys]` to -inf whose key the query has not chosen."""

    @abstractmethod
    def add(self, dkv: Tensor, term: Tensor, scores: Scores) -> None:
        """Adds a gradient of the tile's `kv` into place."""


class _TiledKernel(IndexedKernel):
    @abstractmethod
    def tiles(self, q: Tensor, kv: Tensor, selection: Selection) -> Iterator[_Tile]: ...

    def forward(self, q: Tensor, kv: Tensor, selection: Selection, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse = q.new_empty(*q.shape[:2], value_dim(q, kv)), q.new_empty(*q.shape[:2], 1, dtype=precise(q.dtype))
        for tile in self.tiles(q, kv, selection):
            logits = _logits(tile.fold(q), tile, scores)
            tile.hide(logits)
            largest = logits.amax(-1, keepdim=True).nan_to_num_(nan=math.nan, neginf=0.0)
            weights = logits.sub_(largest).exp_()
            total = weights.sum(-1, keepdim=True)
            weights /= total.clamp(min=1)  # it is below 1 only with no keys. An undivided sum could overflow fp16
            if scores.dropout:
                weights *= _dropout(weights, tile, scores)
            out[tile.rows] = tile.unfold(weights.to(q.dtype) @ tile.kv[..., -out.shape[2] :])
            lse[tile.rows] = tile.unfold(largest + total.log())
        return out, lse.squeeze(2)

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
        dq, dim = torch.empty_like(q), q.shape[2]
        for tile in self.tiles(q, kv, selection):
            queries, grad = tile.fold(q), tile.fold(dout)
            logits = _logits(queries, tile, scores)
            slope = (1 - (logits / scores.softcap).square()) * scores.scale if scores.softcap else scores.scale
            tile.hide(logits)
            weights = logits.sub_(tile.fold(lse[..., None])).exp_()
            dweights = (grad @ tile.kv[..., -dout.shape[2] :].mT).to(lse.dtype)
            kept = weights
            if scores.dropout:
                factors = _dropout(weights, tile, scores)
                kept, dweights = weights * factors, dweights.mul_(factors)
            mean = (grad.to(lse.dtype) * tile.fold(out)).sum(-1, keepdim=True)
            dlogits = dweights.sub_(mean).mul_(weights).mul_(slope).to(q.dtype)
            dq[tile.rows] = tile.unfold(dlogits @ tile.kv[..., :dim])
            dk, dv = dlogits.mT @ queries, kept.to(q.dtype).mT @ grad
            tile.add(dkv, dk.add_(dv) if dim == kv.shape[2] else torch.cat([dk, dv], -1), scores)
        return dq


def _logits(queries: Tensor, tile: _Tile, scores: Scores) -> Tensor:
    logits = (queries @ tile.kv[..., : queries.shape[-1]].mT).to(precise(queries.dtype))
    if scores.softcap:
        return logits.mul_(scores.scale / scores.softcap).tanh_().mul_(scores.softcap)
    return logits.mul_(scores.scale)


def _dropout(weights: Tensor, tile: _Tile, scores: Scores) -> Tensor:
    """The factor for each weight, the same in forward and backward."""
    generator = torch.Generator(weights.device).manual_seed(scores.seed + tile.rows.start)
    kept = torch.rand(weights.shape, generator=generator, device=weights.device) >= scores.dropout
    return kept.to(weights.dtype) / (1 - scores.dropout)


class Gathering(_TiledKernel):
    """Its work grows with the budget, and not with the length. But it copies every chosen key."""

    name = "gather"

    def tiles(self, q: Tensor, kv: Tensor, selection: Selection) -> Iterator[_Tile]:
        per_query = selection.indices.shape[1] * max(kv.shape[1] * kv.shape[2], q.shape[1])
        size = max(selection.tile_values // per_query, 1)
        return (_GatheredTile(kv, selection.indices, slice(row, row + size)) for row in range(0, len(q), size))


class _GatheredTile(_Tile):
    """The batch is `[queries, kv_heads]`, and the rows are the query heads of a KV head."""

    def __init__(self, kv: Tensor, indices: Tensor, rows: slice) -> None:
        self.rows, self._indices = rows, indices[rows, None]
        heads = torch.arange(kv.shape[1], device=kv.device)[:, None]
        self._sources = self._indices.clamp(min=0).long() * kv.shape[1] + heads
        self.kv = kv.flatten(0, 1).index_select(0, self._sources.flatten()).unflatten(0, self._sources.shape)

    def fold(self, x: Tensor) -> Tensor:
        return x[self.rows].unflatten(1, (self.kv.shape[1], -1))

    def unfold(self, x: Tensor) -> Tensor:
        return x.flatten(1, 2)

    def hide(self, logits: Tensor) -> None:
        logits.masked_fill_(self._indices[:, None] < 0, -math.inf)

    def add(self, dkv: Tensor, term: Tensor, scores: Scores) -> None:
        sources, term = self._sources.flatten(), term.flatten(0, 2).to(dkv.dtype)
        if deterministic(scores):  # it sorts, where index_add_ takes its terms in any order
            dkv.flatten(0, 1).index_put_((sources,), term, accumulate=True)
        else:
            dkv.flatten(0, 1).index_add_(0, sources, term)


class MaskedDense(_TiledKernel):
    """Its work grows with the length, but it is a few large products. So it wins up to several times the budget."""

    name = "masked_dense"

    def pairs(self, q: Tensor, selection: Selection) -> int:
        side = min(math.isqrt(_area(q, selection)), len(selection.spans))  # the least width of a tile
        return int(selection.spans.work.clamp(min=side).sum())

    def tiles(self, q: Tensor, kv: Tensor, selection: Selection) -> Iterator[_Tile]:
        for rows, keys in rectangles(selection.spans, _area(q, selection)):
            yield _MaskedTile(kv, selection.indices, rows, keys)


def _area(q: Tensor, selection: Selection) -> int:
    """Of a masked tile. Its backward holds about four tensors with a score for each head."""
    return selection.tile_values // (4 * q.shape[1])


class _MaskedTile(_Tile):
    """The batch is `[kv_heads]`, and the rows are the queries, each with the query heads of a KV head."""

    def __init__(self, kv: Tensor, indices: Tensor, rows: slice, keys: slice) -> None:
        self.rows, self._keys, self.kv = rows, keys, kv[keys].transpose(0, 1)
        columns = (indices[rows].long() + (1 - keys.start)).clamp_(min=0)  # column 0 takes the negative indices
        hidden = torch.ones(len(columns), 1 + self.kv.shape[1], dtype=torch.bool, device=kv.device)
        self._hidden = hidden.scatter_(1, columns, False)[:, None, 1:]

    def fold(self, x: Tensor) -> Tensor:
        return x[self.rows].unflatten(1, (len(self.kv), -1)).transpose(0, 1).flatten(1, 2)

    def unfold(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (len(self._hidden), -1)).transpose(0, 1).flatten(1, 2)

    def hide(self, logits: Tensor) -> None:
        logits.unflatten(1, (len(self._hidden), -1)).masked_fill_(self._hidden, -math.inf)

    def add(self, dkv: Tensor, term: Tensor, scores: Scores) -> None:
        dkv[self._keys].add_(term.transpose(0, 1))
