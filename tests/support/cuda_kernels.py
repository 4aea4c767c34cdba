"""Stand-ins for the CUDA kernels, on CPU tensors: their signatures, argument checks, conventions and traps.

PyTorch's sit behind its real operator schemas. The arithmetic is the reference kernel's, which has its own tests.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from sp_train.kernels import Scores, flash
from sp_train.kernels.reference import Reference
from sp_train.layout.segments import Segments

GENERATOR = torch.Generator()  # the device's default one


def _segments(q, k, v, cu_q, cu_k, max_q, max_k, causal, left, right):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.shape[2] == k.shape[2] == v.shape[2] <= 256 and q.shape[2] % 8 == 0
    assert all(x.stride(2) == 1 and x.data_ptr() % 16 == x.stride(0) % 8 == x.stride(1) % 8 == 0 for x in (q, k, v))
    assert cu_q.dtype == cu_k.dtype == torch.int32 and cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k
    assert max_q > 1, "the decoding path reorders lse"
    assert all(side is None or side < 2**31 for side in (left, right))
    left, right = (side if side is not None and 0 <= side < max_k else None for side in (left, 0 if causal else right))
    if left is not None and right is None:
        right = max_k
    return Segments(tuple(cu_q.tolist()), tuple(cu_k.tolist()), left, right)


def _forward(q, k, v, mask, scale, softcap=0.0, dropout=0.0):
    scores = Scores(scale, softcap, dropout=dropout, seed=GENERATOR.initial_seed())
    out, lse = Reference().forward(q, k, v, _segments(q, k, v, *mask), scores)
    return out.to(q.dtype), lse.T.contiguous()


def _backward(dout, q, k, v, out, lse, mask, scale, softcap=0.0, dropout=0.0, rng_state=None):
    assert dout.dtype == out.dtype == q.dtype and dout.shape == out.shape == q.shape
    assert lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    seed, offset = rng_state.tolist() if dropout else (0, 0)
    scores = Scores(scale, softcap, dropout=dropout, seed=seed + offset)
    grads = Reference().backward(dout, q, k, v, out, lse.T, _segments(q, k, v, *mask), scores)
    return tuple(grad.to(q.dtype) for grad in grads)


# fmt: off
def _flash2_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
                    window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None):
    assert None not in (window_size_left, window_size_right, softcap)
    mask = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size_left, window_size_right
    return *_forward(q, k, v, mask, softmax_scale, softcap, dropout_p), None, None


def _flash2_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
                     max_seqlen_k, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
                     alibi_slopes, deterministic, rng_state=None):
    mask = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size_left, window_size_right
    grads = _backward(dout, q, k, v, out, softmax_lse, mask, softmax_scale, softcap, dropout_p, rng_state)
    for target, grad in zip((dq, dk, dv), grads, strict=True):
        target.copy_(grad)


def _flash4_forward(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, softcap,
                    window_size_left, window_size_right, return_lse=False):
    mask = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size_left, window_size_right
    out, lse = _forward(q, k, v, mask, softmax_scale, softcap)
    return out, lse if return_lse else None, None, None, None


def _flash4_backward(q, k, v, out, dout, lse, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale,
                     causal, softcap, window_size_left, window_size_right, deterministic):
    mask = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size_left, window_size_right
    return _backward(dout, q, k, v, out, lse, mask, softmax_scale, softcap)


def _aten_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug_mask, *, scale, window_size_left=None,
                  window_size_right=None):
    mask = cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right
    return *_forward(q, k, v, mask, scale, dropout=dropout), *(torch.empty(0) for _ in range(3))


def _aten_backward(dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, rng_state, unused, *, scale,
                   window_size_left=None, window_size_right=None):
    assert rng_state.dtype == torch.uint64
    mask = cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right
    return _backward(dout, q, k, v, out, lse, mask, scale, dropout=dropout, rng_state=rng_state)
# fmt: on


PACKAGES = {
    "flash_attn.flash_attn_interface": SimpleNamespace(
        _flash_attn_varlen_forward=_flash2_forward, _flash_attn_varlen_backward=_flash2_backward
    ),
    "flash_attn.cute.interface": SimpleNamespace(_flash_attn_fwd=_flash4_forward, _flash_attn_bwd=_flash4_backward),
}
OPERATORS = {
    "_flash_attention_forward": _aten_forward,
    "_flash_attention_backward": _aten_backward,
}


@contextmanager
def cuda_stand_ins(monkeypatch, capability=(9, 0)):
    for name, package in PACKAGES.items():
        monkeypatch.setitem(sys.modules, name, package)
    monkeypatch.setattr(flash, "capability", lambda device: capability)
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.object(torch.cuda, "default_generators", {None: GENERATOR}),
        patch.object(torch.backends.cuda, "is_flash_attention_available", lambda: True),
    ):
        for name, function in OPERATORS.items():
            library.impl(name, function, "CPU")
        yield
