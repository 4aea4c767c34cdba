"""Stand-ins for the CUDA kernels, on CPU tensors: their signatures, argument checks, conventions and traps.

PyTorch's sit behind its real operator schemas. The arithmetic is the reference kernel's, which has its own tests.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from sp_train.kernels import Scores, cudnn, flash
from sp_train.kernels.reference import Reference
from sp_train.layout.segments import Segments

GENERATOR = torch.Generator()  # the device's default one
MOST_OFFSET = 2**31
MOST_BLOCKS = 65535  # of segments and of heads, which are dimensions of a launch's grid
CALLS = []  # what has run: a path of flash attention, or the shape that cuDNN had to plan


def _assert_addressable(*tensors):
    """Kernels load 16 bytes at a time, and take offsets as 32-bit integers."""
    for x in tensors:
        assert x.data_ptr() % 16 == 0, "a misaligned pointer"
        assert sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) < MOST_OFFSET


def _segments(q, k, v, cu_q, cu_k, max_q, max_k, causal, left, right):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0
    assert q.shape[2] == v.shape[2] or (q.shape[2], v.shape[2]) == (192, 128)
    _assert_addressable(q, k, v)
    assert all(x.stride(2) == 1 and x.stride(0) % 8 == x.stride(1) % 8 == 0 for x in (q, k, v))
    assert cu_q.dtype == cu_k.dtype == torch.int32 and cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k
    assert max(len(cu_q) - 1, q.shape[1]) <= MOST_BLOCKS
    CALLS.append("single query" if max_q == 1 and not causal and right in (None, -1) else "flash")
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
    assert dout.dtype == out.dtype == q.dtype and dout.shape == out.shape == (*q.shape[:2], v.shape[2])
    assert lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    _assert_addressable(dout, out, lse)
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


def _flash3_forward(q, k, v, k_new=None, out_=None, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
                    softmax_scale, causal, window_size_left=-1, window_size_right=-1, softcap=0.0, num_splits=1):
    assert None not in (window_size_left, window_size_right, softcap)
    mask = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size_left, window_size_right
    return *_forward(q, k, v, mask, softmax_scale, softcap), None, None


def _flash3_backward(dout, q, k, v, out, softmax_lse, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dq,
                     dk, dv, softmax_scale, is_causal, window_size_left, window_size_right, softcap, deterministic):
    _flash2_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
                     max_seqlen_k, 0.0, softmax_scale, is_causal, window_size_left, window_size_right, softcap, None,
                     deterministic)


def _flash4_forward(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, softcap,
                    window_size_left, window_size_right, return_lse=False):
    mask = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size_left, window_size_right
    on_blackwell = flash.capability(q.device)[0] > 9
    assert not on_blackwell or q.shape[2] <= 128 or (q.shape[2], v.shape[2]) in [(192, 128), (256, 256)]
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


def _cudnn_mask(q, k, causal):
    assert k.shape[2] > 1 and q.dtype in (torch.float16, torch.bfloat16) and q.shape[3] % 8 == 0
    assert not causal or q.shape[2] == k.shape[2], "its causal mask is aligned top-left"
    CALLS.append((q.shape, q.stride(), k.shape, k.stride(), causal))
    return Segments((0, q.shape[2]), (0, k.shape[2]), None, 0 if causal else None)


def _cudnn_forward(q, k, v, bias, compute_lse, dropout=0.0, causal=False, *, scale):
    _assert_addressable(q, k, v)
    assert compute_lse and bias is None and not dropout
    out, lse = Reference().forward(*(x[0].transpose(0, 1) for x in (q, k, v)), _cudnn_mask(q, k, causal), Scores(scale))
    results = out.to(q.dtype).transpose(0, 1)[None], lse.T.contiguous()[None, :, :, None]
    return *results, None, None, q.shape[2], k.shape[2], None, None, None


def _cudnn_backward(dout, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale):
    assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous() and (max_q, max_k) == (q.shape[2], k.shape[2])
    _assert_addressable(dout, q, k, v, out, lse)
    *rows, lse = (x[0].transpose(0, 1) for x in (dout, q, k, v, out, lse))
    grads = Reference().backward(*rows, lse[..., 0], _cudnn_mask(q, k, causal), Scores(scale))
    return tuple(grad.to(q.dtype).transpose(0, 1)[None] for grad in grads)


def _efficient_call(q, k, v, bias, cu_q, cu_k, max_q, max_k, mask_type, scale):
    assert len(q) == 1 and q.shape[2] == k.shape[2] == v.shape[2], "before torch 2.14 it has no grouped heads"
    _assert_addressable(q, k, v)
    assert cu_q is None or len(cu_q) - 1 <= MOST_BLOCKS
    assert all(x.stride(3) == 1 and x.stride(1) % 8 == x.stride(2) % 8 == 0 for x in (q, k, v))
    assert max_q <= q.shape[1] and max_k <= k.shape[1] and mask_type in (0, 2)
    if bias is not None:
        assert cu_q is None and bias.dtype == q.dtype and bias.shape == (1, q.shape[2], q.shape[1], k.shape[1])
        assert bias.stride(3) == 1 and bias.stride(2) % 8 == 0
    borders = ((0, x.shape[1]) if cu is None else tuple(cu.tolist()) for x, cu in ((q, cu_q), (k, cu_k)))
    scores = Scores(scale, bias=None if bias is None else lambda rows, keys: bias[0, :, rows, keys])
    return Segments(*borders, None, 0 if mask_type else None), scores


def _efficient_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, mask_type, compute_lse=False, *, scale):
    segments, scores = _efficient_call(q, k, v, bias, cu_q, cu_k, max_q, max_k, mask_type, scale)
    out, lse = Reference().forward(q[0], k[0], v[0], segments, scores)
    padded = torch.full((len(segments), q.shape[2], -(-max_q // 32) * 32 * compute_lse), torch.nan)
    for index, (rows, _) in enumerate(segments.spans()):
        padded[index, :, : rows.stop - rows.start] = lse[rows].T
    return out.to(q.dtype)[None], padded, torch.empty(0), torch.empty(0), max_q, max_k


def _efficient_backward(dout, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, *options, scale, num_splits_key=None):
    segments, scores = _efficient_call(q, k, v, bias, cu_q, cu_k, max_q, max_k, options[3], scale)
    _assert_addressable(dout, out, lse)
    assert out.is_contiguous() and lse.is_contiguous() and lse.shape[2] % 32 == 0
    counts = [rows.stop - rows.start for rows, _ in segments.spans()]
    assert all(padded[:, count:].isposinf().all() for padded, count in zip(lse, counts, strict=True))
    lse = torch.cat([padded[:, :count].T for padded, count in zip(lse, counts, strict=True)])
    grads = Reference().backward(dout[0], q[0], k[0], v[0], out[0], lse, segments, scores)
    return *(grad.to(q.dtype)[None] for grad in grads), None


PACKAGES = {
    "flash_attn.flash_attn_interface": SimpleNamespace(
        _flash_attn_varlen_forward=_flash2_forward, _flash_attn_varlen_backward=_flash2_backward
    ),
    "flash_attn_interface": SimpleNamespace(_flash_attn_forward=_flash3_forward, _flash_attn_backward=_flash3_backward),
    "flash_attn.cute.interface": SimpleNamespace(_flash_attn_fwd=_flash4_forward, _flash_attn_bwd=_flash4_backward),
}
OPERATORS = {
    "bmm.dtype": lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    "_flash_attention_forward": _aten_forward,
    "_flash_attention_backward": _aten_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_efficient_attention_forward": _efficient_forward,
    "_efficient_attention_backward": _efficient_backward,
}


@contextmanager
def cuda_stand_ins(monkeypatch, capability=(9, 0)):
    for name, package in PACKAGES.items():
        monkeypatch.setitem(sys.modules, name, package)
    monkeypatch.setattr(flash, "capability", lambda device: capability)
    monkeypatch.setattr(cudnn, "cudnn_version", lambda: 91900)
    CALLS.clear()
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.object(torch.cuda, "default_generators", {None: GENERATOR}),
        patch.object(torch.backends.cuda, "is_flash_attention_available", lambda: True),
    ):
        for name, function in OPERATORS.items():
            library.impl(name, function, "CPU")
        yield
