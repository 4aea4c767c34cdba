"""The flash-attn packages. Only their private functions take a merged `out` and `lse` in backward."""

import importlib
import inspect
from collections.abc import Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sp_train.kernels import flash
from sp_train.kernels.contract import Scores, deterministic
from sp_train.kernels.flash import Flash, Varlen, head_width, rng_state, seeded, version_2_refuses


class _Package(Flash):
    """Arguments go by keyword, because their order differs from release to release."""

    requirement: str
    module: str
    functions: tuple[str, str]

    @property
    def interface(self) -> ModuleType:
        return importlib.import_module(self.module)

    @cached_property
    def unusable(self) -> str | None:
        try:
            signatures = [inspect.signature(getattr(self.interface, name)) for name in self.functions]
        except Exception as error:  # a build for another torch or CUDA fails in many ways
            return f"needs {self.requirement}, which does not load here ({type(error).__name__}: {error})"
        # A function that is registered as a custom operator shows only *args and **kwargs.
        supported = all(each.parameters.keys() & {"window_size_left", "kwargs"} for each in signatures)
        return None if supported else f"needs {self.requirement}, and an older release is installed"


class Flash2(_Package):
    name = "flash2"
    requirement = "flash-attn>=2.7"
    module = "flash_attn.flash_attn_interface"
    functions = "_flash_attn_varlen_forward", "_flash_attn_varlen_backward"

    def _refuses(self, capability: tuple[int, int], width: int, scores: Scores) -> str | None:
        if scores.softcap and scores.dropout:
            return "cannot combine soft-capping with dropout"
        return version_2_refuses(capability, width, scores) or self.unusable

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        with seeded(q.device, scores):
            return self.interface._flash_attn_varlen_forward(q, k, v, **self._options(varlen, scores))[:2]

    def _backward(self, tensors: Sequence[Tensor], varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        grads = [x.new_empty(x.shape) for x in tensors[1:4]]
        self.interface._flash_attn_varlen_backward(
            *tensors,
            *grads,
            **self._options(varlen, scores),
            deterministic=deterministic(scores),
            rng_state=rng_state(grads[0].device, scores, torch.int64),
        )
        return grads

    def _options(self, varlen: Varlen, scores: Scores) -> dict[str, Any]:
        return _options(varlen, scores, unbounded=-1) | {"dropout_p": scores.dropout, "alibi_slopes": None}


class Flash3(_Package):
    name = "flash3"
    requirement = "flash-attn 3 (built from the folder hopper/ of flash-attention's main branch)"
    module = "flash_attn_interface"
    functions = "_flash_attn_forward", "_flash_attn_backward"

    def _refuses(self, capability: tuple[int, int], width: int, scores: Scores) -> str | None:
        if capability[0] != 9:
            return "needs a Hopper GPU"
        if scores.dropout:
            return "has no dropout"
        if deterministic(scores) and width > 192:
            return f"has no deterministic backward for a head width of {width}"
        return self.unusable

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        options = _options(varlen, scores, unbounded=-1)
        splits = 0 if varlen.max_q == 1 else 1  # of the keys; 0 lets the kernel decide
        return self.interface._flash_attn_forward(q, k, v, **options, num_splits=splits)[:2]

    def _backward(self, tensors: Sequence[Tensor], varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        dq, dk, dv = (x.new_empty(x.shape) for x in tensors[1:4])
        options = _options(varlen, scores, unbounded=-1) | {"deterministic": deterministic(scores)}
        options["is_causal"] = options.pop("causal")
        self.interface._flash_attn_backward(*tensors, dq=dq, dk=dk, dv=dv, **options)
        return dq, dk, dv


class Flash4(_Package):
    name = "flash4"
    requirement = "flash-attn-4"
    module = "flash_attn.cute.interface"
    functions = "_flash_attn_fwd", "_flash_attn_bwd"

    def _refuses(self, capability: tuple[int, int], width: int, scores: Scores) -> str | None:
        if capability[0] not in (9, 10, 11):
            return "needs a Hopper or a data-centre Blackwell GPU"
        if scores.dropout:
            return "has no dropout"
        return self.unusable

    def _widths(self, q: Tensor, v: Tensor) -> tuple[int, int]:
        if head_width(q, v) <= 128 or flash.capability(q.device)[0] == 9:
            return super()._widths(q, v)
        return (192, 128) if q.shape[2] <= 192 and v.shape[2] <= 128 else (256, 256)  # Blackwell's only wide kernels

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        q, k, v = q.detach(), k.detach(), v.detach()  # it exports them through DLPack, which refuses requires_grad
        return self.interface._flash_attn_fwd(q, k, v, **_options(varlen, scores), return_lse=True)[:2]

    def _backward(self, tensors: Sequence[Tensor], varlen: Varlen, scores: Scores) -> Sequence[Tensor]:
        named = {name: x.detach() for name, x in zip(("dout", "q", "k", "v", "out", "lse"), tensors, strict=True)}
        return self.interface._flash_attn_bwd(**named, **_options(varlen, scores), deterministic=deterministic(scores))


def _options(varlen: Varlen, scores: Scores, unbounded: int | None = None) -> dict[str, Any]:
    return {
        "cu_seqlens_q": varlen.cu_q,
        "cu_seqlens_k": varlen.cu_k,
        "max_seqlen_q": varlen.max_q,
        "max_seqlen_k": varlen.max_k,
        "softmax_scale": scores.scale,
        "causal": varlen.causal,
        "window_size_left": unbounded if varlen.left is None else varlen.left,
        "window_size_right": unbounded if varlen.right is None else varlen.right,
        "softcap": scores.softcap or 0.0,
    }
