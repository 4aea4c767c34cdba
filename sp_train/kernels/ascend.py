"""Ascend's `npu_fusion_attention`, in its variable-length layout. `torch_npu` registers the operators on import."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_train.kernels.band import split, window
from sp_train.kernels.contract import Scores
from sp_train.kernels.pieces import PiecewiseKernel, Subcall, within_limits
from sp_train.kernels.shapes import widen
from sp_train.layout.segments import Segments

_FULL, _CAUSAL, _BAND = 0, 3, 4  # values of `sparse_mode`. The last two are aligned bottom-right, as we are.
_MOST_PARTS = 16  # that the merge operator takes
_NO_KEYS = -1e30  # stands in for an `lse` of -inf, on which the merge operator's result is not documented


class Limits(NamedTuple):
    """What one call of the operator may hold."""

    tokens: int = 1_000_000
    segments: int = 1000
    heads: int = 256
    width: int = 768


class Ascend(PiecewiseKernel):
    name = "ascend"
    device_type = "npu"
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32)
    limits = Limits()
    operators: Any = torch.ops.npu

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

    def pieces(self, q: Tensor, k: Tensor, segments: Segments) -> list[Subcall]:
        return [
            piece._replace(heads=heads, kv_heads=kv_heads)
            for piece in within_limits(segments, self.limits.segments, self.limits.tokens)
            for heads, kv_heads in _split_heads(q.shape[1], k.shape[1], self.limits.heads)
        ]

    def forward_piece(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        out, peak, total, *_ = self.operators.npu_fusion_attention(
            *_same_width(q, k, v), scale=scores.scale, **_options(q, segments)
        )
        return out[..., : v.shape[2]], peak[..., 0] + total[..., 0].log()

    def backward_piece(
        self, tensors: Sequence[Tensor], segments: Segments, scores: Scores
    ) -> tuple[Tensor, Tensor, Tensor]:
        dout, q, k, v, out, lse = tensors
        *inputs, out = _same_width(q, k, v, dout, out)
        peak = lse.unsqueeze(-1).repeat(1, 1, 8)  # it recomputes exp(score - max) / sum: max = lse and sum = 1 will do
        dq, dk, dv, *_ = self.operators.npu_fusion_attention_grad(
            *inputs,
            softmax_max=peak,
            softmax_sum=torch.ones_like(peak),
            attention_in=out,
            scale_value=scores.scale,
            **_options(q, segments),
        )
        return dq[..., : q.shape[2]], dk[..., : k.shape[2]], dv[..., : v.shape[2]]

    def merge(self, out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in (out, lse, other_out, other_lse))
        if needs_grad or not self._can_merge(out, lse):
            return super().merge(out, lse, other_out, other_lse)
        return self._merge([out, other_out], [lse, other_lse])

    def merge_all(self, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        if len(outs) > _MOST_PARTS or not self._can_merge(outs, lses):
            return super().merge_all(outs, lses)
        return self._merge(outs.unbind(), lses.unbind())

    def _can_merge(self, out: Tensor, lse: Tensor) -> bool:
        width = out.shape[-1]
        return width % 8 == 0 and width <= 512 and lse.dtype in self.dtypes and out.numel() > 0

    def _merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        out, lse = self.operators.npu_attention_update(
            [x.clamp(min=_NO_KEYS).contiguous().view(-1) for x in lses],
            [x.to(lses[0].dtype).contiguous().view(-1, x.shape[-1]) for x in outs],
            update_type=1,  # 0 leaves the merged lse undefined
        )
        return out.view(outs[0].shape), lse.masked_fill(lse < _NO_KEYS / 2, -torch.inf).view(lses[0].shape)


def _split_heads(heads: int, kv_heads: int, limit: int) -> Iterator[tuple[slice, slice]]:
    group = heads // kv_heads
    for kv in split(slice(0, kv_heads), max(limit // group, 1)):
        yield from ((part, kv) for part in split(slice(kv.start * group, kv.stop * group), limit))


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
