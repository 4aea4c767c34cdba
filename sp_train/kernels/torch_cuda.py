"""PyTorch's own CUDA flash kernel, so that a GPU needs no extra install."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sp_train.kernels.contract import Scores
from sp_train.kernels.flash import Flash, Varlen, rng_state, seeded, version_2_refuses


class TorchCuda(Flash):
    name = "torch_cuda"

    def _refuses(self, capability: tuple[int, int], width: int, scores: Scores) -> str | None:
        if scores.softcap:
            return "has no soft-capping (the flash-attn packages have)"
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
