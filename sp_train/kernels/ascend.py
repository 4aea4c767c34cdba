"""Ascend's `npu_fusion_attention`, in its variable-length layout. `torch_npu` registers the operators on import."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_train.kernels.band import bands, split, window
from sp_train.kernels.contract import Kernel, Scores
from sp_train.kernels.shapes import widen
from sp_train.layout.segments import Segments

_FULL, _CAUSAL, _BAND = 0, 3, 4  # values of `sparse_mode`. The last two are aligned bottom-right, as we are.
_NO_KEYS = -1e30  # stands in for an `lse` of -inf, on which the merge operator's result is not documented


class Limits(NamedTuple):
    """What one call of the operator may hold."""

    tokens: int = 1_000_000
    segments: int = 1000
    heads: int = 256
    width: int = 768


class _Call(NamedTuple):
    queries: tuple[slice, slice]  # rows and heads
    keys: tuple[slice, slice]
    segments: Segments


class Ascend(Kernel):
    name = "ascend"
    device_type = "npu"
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32)
    limits = Limits()

    def refuses(self, q: Tensor, v: Tensor, scores: Scores) -> str | None:
        if q.device.type != self.device_type:
            return f"needs NPU tensors, not {q.device.type}"
        if q.dtype not in self.dtypes:
            return f"needs float16, bfloat16 or float32, not {q.dtype}"
        if scores.softcap or scores.bias or scores.dropout:
            return "has no soft-capping, bias or dropout"
        if (width := max(q.shape[-1], v.shape[-1])) > self.limits.width:
            return f"needs a head width of at most {self.limits.width}, not {width}"
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
        calls = self._calls(q, k, segments)
        if len(calls) == 1 and calls[0].segments is segments:
            return _forward(q, k, v, segments, scores)
        wide = torch.promote_types(q.dtype, torch.float32)
        out, lse = q.new_zeros((*q.shape[:2], v.shape[2]), dtype=wide), q.new_full(q.shape[:2], -torch.inf, dtype=wide)
        for rows, keys, mask in calls:
            out[rows], lse[rows] = self.merge(out[rows], lse[rows], *_forward(q[rows], k[keys], v[keys], mask, scores))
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
        calls = self._calls(q, k, segments)
        if len(calls) == 1 and calls[0].segments is segments:
            return _backward(dout, q, k, v, out, lse, segments, scores)
        dq, dk, dv = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v))
        for rows, keys, mask in calls:
            parts = _backward(dout[rows], q[rows], k[keys], v[keys], out[rows], lse[rows], mask, scores)
            for total, part in zip((dq[rows], dk[keys], dv[keys]), parts, strict=True):
                total.add_(part)
        return dq, dk, dv

    def merge(self, out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
        width = out.shape[-1]
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in (out, lse, other_out, other_lse))
        if needs_grad or width % 8 or width > 512 or lse.dtype not in self.dtypes or not out.numel():
            return super().merge(out, lse, other_out, other_lse)
        merged, merged_lse = torch.ops.npu.npu_attention_update(
            [x.clamp(min=_NO_KEYS).contiguous().view(-1) for x in (lse, other_lse)],
            [x.to(lse.dtype).contiguous().view(-1, width) for x in (out, other_out)],
            update_type=1,  # 0 leaves the merged lse undefined
        )
        return merged.view(out.shape), merged_lse.masked_fill(merged_lse < _NO_KEYS / 2, -torch.inf).view(lse.shape)

    def _calls(self, q: Tensor, k: Tensor, segments: Segments) -> list[_Call]:
        return [
            _Call((rows, heads), (keys, kv_heads), mask)
            for rows, keys, mask in _split_tokens(segments, self.limits)
            for heads, kv_heads in _split_heads(q.shape[1], k.shape[1], self.limits.heads)
        ]


def _split_tokens(segments: Segments, limits: Limits) -> Iterator[tuple[slice, slice, Segments]]:
    """Runs of whole segments where those fit in a call, and tiles of a segment that does not."""
    cu_q, cu_k = segments.cu_q, segments.cu_k
    first, count = 0, len(cu_q) - 1
    while first < count:
        end = min(first + limits.segments, *(bisect_right(cu, cu[first] + limits.tokens) - 1 for cu in (cu_q, cu_k)))
        if end - first == count:
            yield slice(0, cu_q[end]), slice(0, cu_k[end]), segments
        elif end > first:
            run_q, run_k = (tuple(border - cu[first] for border in cu[first : end + 1]) for cu in (cu_q, cu_k))
            run = Segments(run_q, run_k, segments.left, segments.right)
            yield slice(cu_q[first], cu_q[end]), slice(cu_k[first], cu_k[end]), run
        else:
            end = first + 1
            (band,) = bands(Segments(cu_q[first : end + 1], cu_k[first : end + 1], segments.left, segments.right))
            yield from ((tile.queries, tile.keys, tile.as_segments()) for tile in band.tiles(limits.tokens))
        first = end


def _split_heads(heads: int, kv_heads: int, limit: int) -> Iterator[tuple[slice, slice]]:
    group = heads // kv_heads
    for kv in split(slice(0, kv_heads), max(limit // group, 1)):
        yield from ((part, kv) for part in split(slice(kv.start * group, kv.stop * group), limit))


def _forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
    out, peak, total, *_ = torch.ops.npu.npu_fusion_attention(
        *_same_width(q, k, v), scale=scores.scale, **_options(q, segments)
    )
    return out[..., : v.shape[2]], peak[..., 0] + total[..., 0].log()


def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments, scores: Scores
) -> tuple[Tensor, Tensor, Tensor]:
    *inputs, out = _same_width(q, k, v, dout, out)
    peak = lse.unsqueeze(-1).repeat(1, 1, 8)  # it recomputes exp(score - max) / sum, so max = lse and sum = 1 will do
    dq, dk, dv, *_ = torch.ops.npu.npu_fusion_attention_grad(
        *inputs,
        softmax_max=peak,
        softmax_sum=torch.ones_like(peak),
        attention_in=out,
        scale_value=scores.scale,
        **_options(q, segments),
    )
    return dq[..., : q.shape[2]], dk[..., : k.shape[2]], dv[..., : v.shape[2]]


def _same_width(*tensors: Tensor) -> list[Tensor]:
    width = max(x.shape[2] for x in tensors)
    return [widen(x, width).contiguous() for x in tensors]


def _options(q: Tensor, segments: Segments) -> dict[str, Any]:
    options = {
        "head_num": q.shape[1],
        "input_layout": "TND",
        "softmax_layout": "TND",  # by default the statistics have this shape, but are head-major in each segment
        "actual_seq_qlen": segments.cu_q[1:],
        "actual_seq_kvlen": segments.cu_k[1:],
    }
    left, right = window(segments)
    if left is None and right is None:
        return options | {"sparse_mode": _FULL}
    options["atten_mask"] = _compressed_mask(q.device)  # without one, every mode is full attention
    if left is None and right == 0:
        return options | {"sparse_mode": _CAUSAL}
    return options | {
        "sparse_mode": _BAND,
        "pre_tockens": segments.max_k if left is None else left,
        "next_tockens": segments.max_q if right is None else right,
    }


@cache
def _compressed_mask(device: torch.device) -> Tensor:
    """The operator derives every causal and band mask from this one, whatever the lengths. True is hidden."""
    return torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu_(1).to(device)
