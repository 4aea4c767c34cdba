"""Kernels that take some calls in several pieces, because of a limit or for speed."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sp_train.kernels.band import Band, bands, length
from sp_train.kernels.contract import Kernel, Scores
from sp_train.layout.segments import Segments

ALL = slice(None)


class Subcall(NamedTuple):
    """Part of a call, which is a call of its own on these rows and heads."""

    queries: slice
    keys: slice
    segments: Segments
    heads: slice = ALL
    kv_heads: slice = ALL

    @staticmethod
    def of_band(band: Band) -> "Subcall":
        return Subcall(band.queries, band.keys, band.as_segments())

    @staticmethod
    def of_run(segments: Segments, first: int, end: int) -> "Subcall":
        """The segments from `first` up to `end`."""
        cu_q, cu_k = segments.cu_q[first : end + 1], segments.cu_k[first : end + 1]
        if end - first < len(segments):
            from_zero = (tuple(border - cu[0] for border in cu) for cu in (cu_q, cu_k))
            segments = Segments(next(from_zero), next(from_zero), segments.left, segments.right)
        return Subcall(slice(cu_q[0], cu_q[-1]), slice(cu_k[0], cu_k[-1]), segments)

    def inside(self, call: "Subcall") -> "Subcall":
        """This piece of `call`, as a piece of what `call` is a piece of."""
        return self._replace(queries=_moved(self.queries, call.queries.start), keys=_moved(self.keys, call.keys.start))


class PiecewiseKernel(Kernel):
    """Where pieces share rows, their results are merged and their gradients summed, in fp32."""

    @abstractmethod
    def pieces(self, q: Tensor, k: Tensor, segments: Segments) -> list[Subcall]:
        """Pieces that hold each score once."""

    @abstractmethod
    def forward_piece(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores
    ) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def backward_piece(
        self, tensors: Sequence[Tensor], segments: Segments, scores: Scores
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`tensors` are `dout`, q, k, v, `out` and `lse`."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
        pieces = self._pieces(q, k, segments)
        if _is_whole(pieces, k):
            return self.forward_piece(q, k, v, pieces[0].segments, scores)
        wide, merges = torch.promote_types(q.dtype, torch.float32), not _cover_once([p.queries for p in pieces], len(q))
        shape, lse = (*q.shape[:2], v.shape[2]), q.new_full(q.shape[:2], -torch.inf, dtype=wide)
        out = q.new_zeros(shape, dtype=wide) if merges else q.new_empty(shape)
        for rows, keys, mask, own_scores in _each(pieces, scores):
            part = self.forward_piece(q[rows], k[keys], v[keys], mask, own_scores)
            out[rows], lse[rows] = self.merge(out[rows], lse[rows], *part) if merges else part
            del part  # before the next piece's is made
        return out, lse

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        segments: Segments,
        scores: Scores,
    ) -> tuple[Tensor, Tensor, Tensor]:
        pieces = self._pieces(q, k, segments)
        if _is_whole(pieces, k):
            return self.backward_piece((dout, q, k, v, out, lse), pieces[0].segments, scores)
        once = _cover_once([p.queries for p in pieces], len(q)) and _cover_once([p.keys for p in pieces], len(k))
        dq, dk, dv = (x.new_empty(x.shape) if once else x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v))
        write = Tensor.copy_ if once else Tensor.add_
        for rows, keys, mask, own_scores in _each(pieces, scores):
            parts = self.backward_piece((dout[rows], q[rows], k[keys], v[keys], out[rows], lse[rows]), mask, own_scores)
            for total, part in zip((dq[rows], dk[keys], dv[keys]), parts, strict=True):
                write(total, part)
            del parts, part
        return dq, dk, dv

    def _pieces(self, q: Tensor, k: Tensor, segments: Segments) -> list[Subcall]:
        """The same objects for every layer, so that their borders are uploaded once."""
        key = self, q.shape, q.stride(0), k.shape, k.stride(0)
        if key not in segments.derived:
            segments.derived[key] = self.pieces(q, k, segments)
        return segments.derived[key]


def within_limits(segments: Segments, most_segments: int, most_tokens: int) -> Iterator[Subcall]:
    """Runs of whole segments where those fit in a call, and tiles of a segment that does not."""
    first = 0
    while first < len(segments):
        fitting = (bisect_right(cu, cu[first] + most_tokens) - 1 for cu in (segments.cu_q, segments.cu_k))
        end = min(first + most_segments, *fitting)
        if end > first:
            yield Subcall.of_run(segments, first, end)
        else:
            yield from map(Subcall.of_band, band_of(segments, first).tiles(most_tokens))
        first = max(end, first + 1)


def long_and_short(segments: Segments, shortest: float) -> Iterator[Band | Subcall]:
    """In order, a band for each segment with `shortest` queries and keys or more, and a call for each run of others."""
    long = [min(map(length, sides)) >= shortest for sides in segments.spans()]
    for is_long, group in groupby(range(len(segments)), long.__getitem__):
        run = list(group)
        if is_long:
            yield from (band_of(segments, index) for index in run)
        else:
            yield Subcall.of_run(segments, run[0], run[-1] + 1)


def band_of(segments: Segments, index: int) -> Band:
    one = slice(index, index + 2)
    return next(bands(Segments(segments.cu_q[one], segments.cu_k[one], segments.left, segments.right)))


def _moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _cover_once(spans: list[slice], rows: int) -> bool:
    """Whether the `spans`, in their order, hold each of so many rows exactly once."""
    return sum(map(length, spans)) == rows and all(first.stop <= second.start for first, second in pairwise(spans))


def _is_whole(pieces: list[Subcall], k: Tensor) -> bool:
    return len(pieces) == 1 and pieces[0].segments.cu_k[-1] == len(k)


def _each(
    pieces: list[Subcall], scores: Scores
) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice], Segments, Scores]]:
    for number, piece in enumerate(pieces):
        own = replace(scores, seed=hash((scores.seed, number)) % 2**63) if scores.dropout else scores
        yield (piece.queries, piece.heads), (piece.keys, piece.kv_heads), piece.segments, own
