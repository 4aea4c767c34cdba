"""Indexed attention under autograd, for grouped heads and for latents.

Latents are never expanded. The expansion is linear, so it moves onto the queries and the outputs. That makes those
several times wider, so they exist only for a tile of queries at a time, and backward makes them again.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sp_train.comm.groups import Group
from sp_train.comm.transfers import start_all_gather
from sp_train.kernels import Scores
from sp_train.kernels.indexed.contract import IndexedKernel, Selection
from sp_train.kernels.indexed.select import select_indexed
from sp_train.kernels.shapes import precise
from sp_train.kernels.varlen import follow_autocast, with_new_seed
from sp_train.strategies.function import SavedAttention
from sp_train.strategies.latent import Expansion


def indexed_attention(
    q: Tensor,
    kv: Tensor,
    selection: Selection,
    scores: Scores,
    *,
    sinks: Tensor | None = None,
    expansion: Expansion | None = None,
    kernel: str = "auto",
    kept: SavedAttention | None = None,
    keys_over: Group | None = None,
) -> Tensor:
    """Returns `[queries, heads, value dim]`.

    Args:
        q: `[queries, heads, dim]`.
        kv: `[keys, kv_heads, dim + value dim]`, or with an `expansion` `[keys, 1, the rows of its matrix]`.
        sinks: `[heads]`, the score of one more key whose value is zero.
        keys_over: In decoding, the ranks that have the same queries, and each a part of the keys. It has no backward.
    """
    q, kv, _ = follow_autocast(q, kv, kv)
    matrix = None if expansion is None else expansion.matrix.to(q.dtype)
    like = q if matrix is None else q.new_empty(0, q.shape[1], kv.shape[2])
    call = _Call(select_indexed(like, kv, selection, scores, kernel), selection, with_new_seed(scores), keys_over)
    with torch.autocast(q.device.type, enabled=False):
        return _Indexed.apply(q.contiguous(), kv.contiguous(), sinks, matrix, call, kept)


@dataclass(frozen=True)
class _Call:
    kernel: IndexedKernel
    selection: Selection
    scores: Scores
    keys_over: Group | None

    def tiles(self, q: Tensor, width: int) -> Iterator[tuple[slice, "_Call"]]:
        """As many queries at a time as fit when each head has a latent's `width`."""
        size = max(self.selection.tile_values // (q.shape[1] * width), 1)
        for start in range(0, len(q), size):
            rows, scores = slice(start, start + size), replace(self.scores, seed=self.scores.seed + start)
            yield rows, replace(self, selection=self.selection[rows], scores=scores)

    def attend(self, q: Tensor, kv: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """`out`, and a finite `lse`."""
        out, lse = self.kernel.forward(q, kv, self.selection, self.scores)
        if self.keys_over and self.keys_over.size > 1:
            parts = start_all_gather(torch.cat([out, lse[..., None]], 2)[None], self.keys_over).wait()
            lse = parts[..., -1].logsumexp(0)
            out = (parts[..., :-1] * _share(parts[..., -1], lse)).sum(0)
        if sinks is not None:
            without, lse = lse, torch.logaddexp(lse, sinks.to(lse.dtype))
            out = out * _share(without, lse)
        return out.to(q.dtype), lse.nan_to_num(nan=torch.nan, neginf=0.0)


def _share(part: Tensor, whole: Tensor) -> Tensor:
    """From two log-sum-exps, the factor for the output over a part of the keys."""
    return (part - whole.nan_to_num(neginf=0.0)).exp()[..., None]


def _into_latent(x: Tensor, matrix: Tensor) -> Tensor:
    return torch.einsum("qhd,lhd->qhl", x, matrix).contiguous()


def _from_latent(x: Tensor, matrix: Tensor) -> Tensor:
    return torch.einsum("qhl,lhd->qhd", x, matrix)


class _Indexed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        kv: Tensor,
        sinks: Tensor | None,
        matrix: Tensor | None,
        call: _Call,
        kept: SavedAttention | None,
    ) -> Tensor:
        if kept is not None and kept.tensors:
            out, lse = kept.pop()
        else:
            out, lse = _forward(call, q, kv, sinks, matrix)
            if kept is not None:
                kept.put([out, lse])
        # The indices are saved as the other tensors are, so that a checkpoint frees them.
        ctx.call = replace(call, selection=replace(call.selection, indices=torch.empty(0)))
        ctx.save_for_backward(q, kv, sinks, matrix, out, lse, call.selection.indices)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, sinks, matrix, out, lse, indices = ctx.saved_tensors
        call = replace(ctx.call, selection=replace(ctx.call.selection, indices=indices))
        dkv, dsinks, dmatrix = torch.zeros_like(kv, dtype=lse.dtype), None, None
        with torch.autocast(dout.device.type, enabled=False):
            if sinks is not None:
                dsinks = -((sinks - lse).exp() * torch.linalg.vecdot(out.to(lse.dtype), dout.to(lse.dtype))).sum(0)
            if matrix is not None:
                dq, dmatrix = _latent_backward(call, dout, q, kv, sinks, matrix, dkv)
            elif len(q):
                dq = call.kernel.backward(dout, q, kv, out, lse, dkv, call.selection, call.scores)
            else:
                dq = torch.empty_like(q)
        return dq, dkv, dsinks, dmatrix, None, None


def _forward(call: _Call, q: Tensor, kv: Tensor, sinks: Tensor | None, matrix: Tensor | None) -> tuple[Tensor, Tensor]:
    if matrix is None and len(q):
        return call.attend(q, kv, sinks)
    value_dim = (kv if matrix is None else matrix).shape[2] - q.shape[2]
    out, lse = q.new_empty(*q.shape[:2], value_dim), q.new_empty(q.shape[:2], dtype=precise(q.dtype))
    if matrix is not None:
        to_keys, to_values = matrix.split([q.shape[2], value_dim], 2)
        for rows, tile in call.tiles(q, len(matrix)):
            latent_out, lse[rows] = tile.attend(_into_latent(q[rows], to_keys), kv, sinks)
            out[rows] = _from_latent(latent_out, to_values)
    return out, lse


def _latent_backward(
    call: _Call, dout: Tensor, q: Tensor, kv: Tensor, sinks: Tensor | None, matrix: Tensor, dkv: Tensor
) -> tuple[Tensor, Tensor]:
    dq, dmatrix = torch.empty_like(q), torch.zeros_like(matrix, dtype=dkv.dtype)
    (to_keys, to_values), (dto_keys, dto_values) = (x.tensor_split([q.shape[2]], 2) for x in (matrix, dmatrix))
    for rows, tile in call.tiles(q, len(matrix)):
        latent_q, latent_dout = _into_latent(q[rows], to_keys), _into_latent(dout[rows], to_values)
        latent_out, lse = tile.attend(latent_q, kv, sinks)
        latent_dq = call.kernel.backward(latent_dout, latent_q, kv, latent_out, lse, dkv, tile.selection, tile.scores)
        dq[rows] = _from_latent(latent_dq, to_keys)
        dto_keys += torch.einsum("qhl,qhd->lhd", latent_dq, q[rows])
        dto_values += torch.einsum("qhl,qhd->lhd", latent_out, dout[rows])
    return dq, dmatrix
