"""PyTorch's own CUDA flash kernel, so that a GPU needs no extra install. Large plain calls go to cuDNN."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sp_train.kernels import cudnn
from sp_train.kernels.check import Shape, check_once
from sp_train.kernels.contract import Scores
from sp_train.kernels.flash import Flash, Varlen, rng_state, seeded, version_2_refuses
from sp_train.layout.segments import Segments

_CUDNN = cudnn.Cudnn()


class TorchCuda(Flash):
    name = "torch_cuda"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
        forward = _CUDNN.forward if _for_cudnn(q, v, segments, scores) else super().forward
        return forward(q, k, v, segments, scores)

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
        backward = _CUDNN.backward if _for_cudnn(q, v, segments, scores) else super().backward
        return backward(dout, q, k, v, out, lse, segments, scores)

    def _refuses(self, capability: tuple[int, int], width: int, scores: Scores) -> str | None:
        if scores.softcap:
            return "has no soft-capping (flash-attn and flash-attn-4 have)"
        if not torch.backends.cuda.is_flash_attention_available():
            return "is missing from this build of PyTorch"
        return version_2_refuses(capability, width, scores)

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        with seeded(q.device, scores):
            results = torch.ops.aten._flash_attention_forward(
                q, k, v, return_debug_mask=False, **_options(varlen, scores)
            )
        return results[:2]

    def _backward(self, tensors: Sequence[Tensor], varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        state = rng_state(tensors[0].device, scores, torch.uint64)
        with _deterministic(scores):
            return torch.ops.aten._flash_attention_backward(
                *tensors, rng_state=state, unused=state.new_empty(()), **_options(varlen, scores)
            )


def _for_cudnn(q: Tensor, v: Tensor, segments: Segments, scores: Scores) -> bool:
    if not cudnn.pays(q, segments) or _CUDNN.refuses(q, v, scores):
        return False
    check_once(_CUDNN, Shape(q.device, q.dtype, q.shape[2], v.shape[2]), cudnn.CHECKED)
    return True


def _options(varlen: Varlen, scores: Scores) -> dict[str, Any]:
    return {
        "cum_seq_q": varlen.cu_q,
        "cum_seq_k": varlen.cu_k,
        "max_q": varlen.max_q,
        "max_k": varlen.max_k,
        "dropout_p": scores.dropout,
        "is_causal": varlen.causal,
        "scale": scores.scale,
        "window_size_left": varlen.left,
        "window_size_right": varlen.right,
    }


@contextmanager
def _deterministic(scores: Scores) -> Iterator[None]:
    """The operator has no argument for it, and reads PyTorch's global switch."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error" if scores.deterministic else mode)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
