"""PyTorch's memory-efficient kernel. It is slower than flash attention, but takes fp32, any GPU and any head width."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sp_train.kernels import flash
from sp_train.kernels.band import Band, bands, window
from sp_train.kernels.contract import Scores, deterministic
from sp_train.kernels.pieces import PiecewiseKernel, Subcall, within_limits
from sp_train.kernels.shapes import aligned, round_up
from sp_train.layout.segments import Segments

# Full, and causal aligned bottom-right, by `window`.
_MASK_TYPES: dict[tuple[int | None, int | None], int] = {(None, None): 0, (None, 0): 2}
TILE = 1024  # queries and keys, under a window


class Efficient(PiecewiseKernel):
    name = "efficient"

    def refuses(self, q: Tensor, v: Tensor, scores: Scores) -> str | None:
        if q.device.type != "cuda":
            return f"needs CUDA tensors, not {q.device.type}"
        if q.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return f"needs float16, bfloat16 or float32, not {q.dtype}"
        if q.dtype == torch.bfloat16 and flash.capability(q.device) < (8, 0):
            return "needs float16 or float32 on a GPU older than Ampere"
        if scores.softcap or scores.bias or scores.dropout:
            return "has no soft-capping, bias or dropout"
        return None

    def pieces(self, q: Tensor, k: Tensor, segments: Segments) -> list[Subcall]:
        if window(segments) not in _MASK_TYPES:
            # The operator's own window is aligned top-left in backward only. So windows are a bias on small tiles.
            return [Subcall.of_band(tile) for band in bands(segments) for tile in band.tiles(TILE)]
        # It gives each segment the buffers of the longest, and addresses the tokens with 32 bits.
        even = 4 * max(len(q), len(k)) // max(segments.max_q, segments.max_k)
        most_tokens = flash.Flash.most_elements // max(q.stride(0), k.stride(0), q[0].numel())
        return list(within_limits(segments, min(even, flash.Flash.most_segments), most_tokens))

    def forward_piece(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        heads = q.shape[1]
        out, lse, *_ = torch.ops.aten._efficient_attention_forward(
            *(_batched(x, heads) for x in (q, k, v)), compute_log_sumexp=True, **_options(q, segments, scores)
        )
        return out[0, :, :, : v.shape[2]], lse.transpose(1, 2)[_padded_rows(segments, q.device)]

    def backward_piece(
        self, tensors: Sequence[Tensor], segments: Segments, scores: Scores
    ) -> tuple[Tensor, Tensor, Tensor]:
        dout, q, k, v, out, lse = tensors
        heads, unused = q.shape[1], torch.empty((), dtype=torch.int64, device="cpu")
        # The operator reads past a segment's last query, and relies on inf there.
        padded = lse.new_full((len(segments), heads, round_up(segments.max_q, 32)), torch.inf)
        padded.transpose(1, 2)[_padded_rows(segments, q.device)] = lse
        grads = torch.ops.aten._efficient_attention_backward(
            *(_batched(x, heads) for x in (dout, q, k, v)),
            out=_batched(out, heads).contiguous(),
            logsumexp=padded,
            philox_seed=unused,
            philox_offset=unused,
            bias_requires_grad=False,
            num_splits_key=1 if deterministic(scores) else None,
            **_options(q, segments, scores),
        )
        dq, dk, dv = (_unbatched(grad, x) for grad, x in zip(grads, (q, k, v), strict=False))
        return dq, dk, dv


def _options(q: Tensor, segments: Segments, scores: Scores) -> dict[str, Any]:
    mask_type, bias = _MASK_TYPES.get(window(segments)), None
    cu_q, cu_k = segments.on(q.device) if len(segments) > 1 else (None, None)
    if mask_type is None:
        (tile,) = bands(segments)
        bias = _bias(segments.max_q, segments.max_k, tile.low, tile.high, q.dtype, q.device).expand(
            1, q.shape[1], -1, -1
        )
    return {
        "bias": bias,
        "cu_seqlens_q": cu_q,
        "cu_seqlens_k": cu_k,
        "max_seqlen_q": segments.max_q,
        "max_seqlen_k": segments.max_k,
        "dropout_p": 0.0,
        "custom_mask_type": mask_type or 0,
        "scale": scores.scale,
    }


@lru_cache(maxsize=16)
def _bias(queries: int, keys: int, low: int, high: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    hidden = Band(slice(0, queries), slice(0, keys), low, high).hidden(device)
    rows = torch.zeros(queries, round_up(keys, 16), dtype=dtype, device=device)  # each aligned, as the operator needs
    return rows[:, :keys].masked_fill_(hidden, -torch.inf)


def _padded_rows(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each query's segment and its place there, which is how the operator lays out `lse`."""
    cu_q, rows = segments.on(device)[0], torch.arange(segments.cu_q[-1], dtype=torch.int32, device=device)
    segment = torch.bucketize(rows, cu_q, right=True) - 1
    return segment, rows - cu_q[segment]


def _batched(x: Tensor, heads: int) -> Tensor:
    """`[1, tokens, heads, a multiple of 8]`. Older releases of PyTorch need a KV head for each query head."""
    if x.shape[1] < heads:
        x = x.repeat_interleave(heads // x.shape[1], dim=1)
    return aligned(x, round_up(x.shape[2], 8))[None]


def _unbatched(grad: Tensor, like: Tensor) -> Tensor:
    grad = grad[0, :, :, : like.shape[2]]
    return grad if grad.shape == like.shape else grad.unflatten(1, (like.shape[1], -1)).sum(2, dtype=torch.float32)
