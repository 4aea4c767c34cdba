"""Attention as plain matrix products on large tiles, for heads that are too wide for flash attention and cuDNN.

The scores pass through memory. But at a width of 512, as in Gemma 4, a score takes so much arithmetic that this
costs less than the memory-efficient kernel's small blocks may. The timing at first use decides between the two.
Runs of short segments go to that kernel either way, since it takes many in one launch.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sp_train.kernels import flash
from sp_train.kernels.band import Band, bands
from sp_train.kernels.contract import Kernel, Scores
from sp_train.kernels.efficient import Efficient
from sp_train.kernels.pieces import Subcall, long_and_short
from sp_train.layout.segments import Segments


class Matmul(Efficient):
    name = "matmul"

    def __init__(self, tile_scores: int = 2**26, shortest_segment: int = 2048) -> None:
        self.shortest_segment = shortest_segment
        self.tile_scores = tile_scores  # over all heads. Backward holds 10 bytes for each

    def for_tiny_inputs(self) -> Kernel:
        return Matmul(tile_scores=2**16, shortest_segment=100)

    def refuses(self, q: Tensor, v: Tensor, scores: Scores) -> str | None:
        if q.device.type != "cuda":
            return f"needs CUDA tensors, not {q.device.type}"
        if q.dtype not in (torch.float16, torch.bfloat16) or flash.capability(q.device) < (8, 0):
            return "needs float16 or bfloat16, on an Ampere GPU or a newer one"
        if scores.softcap or scores.bias or scores.dropout or scores.scale <= 0:
            return "has no soft-capping, bias or dropout, and needs a scale above 0"
        return None if flash.head_width(q, v) > 256 else "is only for head widths above 256"

    def pieces(self, q: Tensor, k: Tensor, segments: Segments) -> list[Subcall]:
        side = max(math.isqrt(self.tile_scores // q.shape[1]) // 64, 1) * 64
        pieces: list[Subcall] = []
        for part in long_and_short(segments, self.shortest_segment):
            if isinstance(part, Band):
                pieces += map(Subcall.of_band, part.tiles(side))
            else:
                pieces += [piece.inside(part) for piece in super().pieces(q[part.queries], k[part.keys], part.segments)]
        return pieces

    def forward_piece(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        if len(segments) > 1:
            return super().forward_piece(q, k, v, segments, scores)
        kv_heads = k.shape[1]
        logits = _unscaled_logits(_grouped(q, kv_heads), _grouped(k, kv_heads), segments)
        peak = logits.amax(-1, keepdim=True).mul_(scores.scale)
        weights = _weights(logits, scores.scale, peak, q.dtype)
        total = weights.sum(-1, keepdim=True, dtype=torch.float32)
        out = _product(weights, _grouped(v, kv_heads)).div_(total)
        return _ungrouped(out, q), _ungrouped(total.log_().add_(peak), q).squeeze(-1)

    def backward_piece(
        self, tensors: Sequence[Tensor], segments: Segments, scores: Scores
    ) -> tuple[Tensor, Tensor, Tensor]:
        if len(segments) > 1:
            return super().backward_piece(tensors, segments, scores)
        queries, keys = tensors[1:3]
        dout, q, k, v, out, lse = (_grouped(x, keys.shape[1]) for x in (*tensors[:5], tensors[5].unsqueeze(-1)))
        weights = _weights(_unscaled_logits(q, k, segments), scores.scale, lse, q.dtype)
        dv = _product(weights.mT, dout)
        dweights = _product(dout, v.mT).sub_((dout.float() * out).sum(-1, keepdim=True))
        dlogits = torch.mul(dweights, weights, out=weights)
        dq, dk = _product(dlogits, k).mul_(scores.scale), _product(dlogits.mT, q).mul_(scores.scale)
        return _ungrouped(dq, queries), _ungrouped(dk, keys), _ungrouped(dv, keys)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """On the matrix units, with a result in fp32."""
    return torch.bmm(left, right, out_dtype=torch.float32)


def _unscaled_logits(q: Tensor, k: Tensor, segments: Segments) -> Tensor:
    logits, (tile,) = _product(q, k.mT), bands(segments)
    if tile.cut_left or tile.cut_right:
        logits.view(-1, segments.max_q, segments.max_k).masked_fill_(tile.hidden(q.device), -torch.inf)
    return logits


def _weights(logits: Tensor, scale: float, shift: Tensor, dtype: torch.dtype) -> Tensor:
    """`exp(scale * logits - shift)`, in two passes over the `logits`, which it overwrites."""
    torch.add(-shift, logits, alpha=scale, out=logits)
    return torch.exp(logits, out=torch.empty_like(logits, dtype=dtype))


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """`[tokens, heads, dim]` -> `[kv_heads, heads / kv_heads * tokens, dim]`."""
    return x.transpose(0, 1).reshape(kv_heads, -1, x.shape[2])


def _ungrouped(x: Tensor, like: Tensor) -> Tensor:
    return x.view(-1, len(like), x.shape[2]).transpose(0, 1)
