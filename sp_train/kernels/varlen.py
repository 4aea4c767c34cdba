"""Variable-length attention on one device, under autograd. And what every entry to the kernels does to its inputs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sp_train.kernels.contract import Kernel, Scores
from sp_train.kernels.select import select_kernel
from sp_train.layout.segments import Segments
from sp_train.profiling import stage


@torch.compiler.disable
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scores: Scores,
    kernel: str = "auto",
    kept: list[Tensor] | None = None,
) -> Tensor:
    """Attention within each of the `segments`, in one kernel call. It follows autocast.

    q is `[queries, heads, dim]`, k `[keys, kv_heads, dim]` and v `[keys, kv_heads, value_dim]`. The result is
    `[queries, heads, value_dim]`. `kernel` is a kernel's name, or "auto".

    An empty list `kept` is filled with the kernel's results. Handed that list again, a recomputation runs no kernel.
    """
    q, k, v = follow_autocast(q, k, v)
    with torch.autocast(q.device.type, enabled=False):
        return _Varlen.apply(q, k, v, segments, with_new_seed(scores), select_kernel(q, v, scores, kernel), kept)


def follow_autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Casts as autocast does for `scaled_dot_product_attention`."""
    if not torch.is_autocast_enabled(q.device.type) or q.dtype == torch.float64:
        return q, k, v
    dtype = torch.get_autocast_dtype(q.device.type)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def with_new_seed(scores: Scores, rank: int = 0) -> Scores:
    """Draws dropout's seed from the host's generator, which checkpointing rewinds.

    The rank is mixed in, so that ranks with the same seed get different dropout masks.
    """
    if not scores.dropout:
        return scores
    return replace(scores, seed=hash((int(torch.randint(2**62, (), device="cpu")), rank)) % 2**63)


class _Varlen(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Segments,
        scores: Scores,
        kernel: Kernel,
        kept: list[Tensor] | None,
    ) -> Tensor:
        with stage("kernel"):
            out, lse = (result.detach() for result in kept) if kept else kernel.forward(q, k, v, segments, scores)
        out = out.to(q.dtype)
        if kept is not None and not kept:
            kept += out.detach(), lse
        ctx.call = kernel, segments, scores
        ctx.save_for_backward(q, k, v, out, lse.nan_to_num(nan=torch.nan, neginf=0.0) if scores.bias else lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        kernel, segments, scores = ctx.call
        with stage("kernel"), torch.autocast(dout.device.type, enabled=False):
            grads = kernel.backward(dout, *ctx.saved_tensors, segments, scores)
        return *(grad.to(dout.dtype) for grad in grads), None, None, None, None
