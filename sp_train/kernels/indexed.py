"""Attention in which each query names its own keys. Its work grows with how many it names, not with how many exist.

It is made of PyTorch's gather and batched products, by tiles of queries, on any device.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sp_train.kernels.contract import Scores


def indexed_attention(
    q: Tensor, k: Tensor, v: Tensor | None, indices: Tensor, scores: Scores, sinks: Tensor | None, tile_values: int
) -> Tensor:
    """Returns `[queries, heads, value dim]`.

    Args:
        q: `[queries, heads, dim]`.
        k: `[keys, key heads, dim]`.
        v: `[keys, key heads, value dim]`, or None if the keys are the values too.
        indices: `[queries, budget]`, rows of `k`. A negative one names none, but each query has at least one.
        scores: The scale, and any soft-capping and dropout.
        sinks: `[heads]`, the score of one more key whose value is zero.
        tile_values: About how many values a tile's gathered keys, or its scores, may hold.
    """
    kind = q.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and q.dtype != torch.float64 else q.dtype
    per_query = indices.shape[1] * max(k.shape[1] * k.shape[2], q.shape[1])
    tiles = _Tiles(indices, scores, max(tile_values // per_query, 1))
    return _Indexed.apply(tiles, q.to(dtype), k.to(dtype), None if v is None else v.to(dtype), sinks)


@dataclass(frozen=True)
class _Tiles:
    indices: Tensor
    scores: Scores
    queries: int  # in a tile

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        """Each tile's queries, and the rows of their keys end to end."""
        for start in range(0, len(self.indices), self.queries):
            rows = slice(start, start + self.queries)
            yield rows, self.indices[rows].flatten().clamp(min=0).long()

    def attend(self, rows: slice, q: Tensor, k: Tensor, v: Tensor | None, sinks: Tensor | None) -> Tensor:
        """On a tile's queries, and their gathered keys and values."""
        scores, unnamed = self.scores, self.indices[rows, None, None] < 0
        k = k.unflatten(0, (len(q), -1))
        v = k if v is None else v.unflatten(0, (len(q), -1))
        logits = torch.einsum("qkgd,qbkd->qkgb", q.unflatten(1, (k.shape[2], -1)), k)
        logits = logits.to(torch.promote_types(q.dtype, torch.float32)) * scores.scale
        if scores.softcap:
            logits = (logits / scores.softcap).tanh() * scores.softcap
        logits = logits.masked_fill(unnamed, -math.inf)
        weights = logits.softmax(-1)
        if sinks is not None:
            weights = weights * (logits.logsumexp(-1) - sinks.view(k.shape[2], -1)).sigmoid()[..., None]
        if scores.dropout:
            generator = torch.Generator(q.device).manual_seed(scores.seed + rows.start)
            kept = torch.rand(weights.shape, generator=generator, device=q.device) >= scores.dropout
            weights = weights * kept / (1 - scores.dropout)
        return torch.einsum("qkgb,qbkd->qkgd", weights.to(v.dtype), v).flatten(1, 2)


class _Indexed(torch.autograd.Function):
    """Backward recomputes each tile, and adds its keys' gradients into place in fp32."""

    @staticmethod
    def forward(ctx: Any, tiles: _Tiles, q: Tensor, k: Tensor, v: Tensor | None, sinks: Tensor | None) -> Tensor:
        ctx.tiles = tiles
        ctx.save_for_backward(q, k, v, sinks)
        out = q.new_empty(*q.shape[:2], (k if v is None else v).shape[2])
        with torch.autocast(q.device.type, enabled=False):
            for rows, keys in tiles:
                out[rows] = tiles.attend(rows, q[rows], k[keys], None if v is None else v[keys], sinks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tiles, inputs = ctx.tiles, dict(zip(("q", "k", "v", "sinks"), ctx.saved_tensors, strict=True))
        wide = torch.promote_types(grad.dtype, torch.float32)
        totals = {name: torch.zeros_like(x, dtype=wide) for name, x in inputs.items() if x is not None}
        for rows, keys in tiles:
            parts = {"q": rows, "k": keys, "v": keys, "sinks": slice(None)}
            leaves = {name: inputs[name][parts[name]].detach().requires_grad_() for name in totals}
            with torch.enable_grad():
                out = tiles.attend(rows, *map(leaves.get, inputs))
            for name, term in zip(leaves, torch.autograd.grad(out, list(leaves.values()), grad[rows]), strict=True):
                if isinstance(parts[name], slice):
                    totals[name][parts[name]] += term
                elif tiles.scores.deterministic:  # it sorts, where index_add_ takes its terms in any order
                    totals[name].index_put_((keys,), term.to(wide), accumulate=True)
                else:
                    totals[name].index_add_(0, keys, term.to(wide))
        return None, *map(totals.get, inputs)
