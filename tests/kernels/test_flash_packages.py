"""The real flash-attn packages, where they are installed, on tensors without data. No GPU is needed."""

from importlib import metadata

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from sp_train.kernels import Scores
from sp_train.kernels.flash import Varlen
from sp_train.kernels.flash_attn import Flash2, Flash4
from sp_train.layout.segments import Segments

CALLS = pytest.mark.parametrize(
    ("dim", "mask", "scores"),
    [
        (128, (True, None, None), Scores(0.1)),
        (256, (False, 5, 0), Scores(0.1, softcap=30.0)),
        (80, (False, None, None), Scores(0.1)),
    ],
)


def installed(package):
    found = any(metadata.distributions(name=package))
    return pytest.mark.skipif(not found, reason=f"needs {package}")


def assert_shapes(kernel, device, dim, mask, scores):
    q, k, v = (torch.empty(40, heads, dim, dtype=torch.bfloat16, device=device) for heads in (7, 1, 1))
    varlen = Varlen(Segments((0, 10, 40), (0, 10, 40)), torch.device(device), 30, 30, *mask)
    out, lse = kernel._forward(q, k, v, varlen, scores)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (7, 40), torch.float32)
    assert [x.shape for x in kernel._backward((out, q, k, v, out, lse), varlen, scores)] == [q.shape, k.shape, v.shape]


@installed("flash-attn")
@CALLS
def test_flash2_takes_our_calls(dim, mask, scores):
    assert Flash2().unusable is None
    assert_shapes(Flash2(), "meta", dim, mask, scores)


@installed("flash-attn-4")
@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs it")
@CALLS
def test_flash4_compiles_our_calls_for_hopper(monkeypatch, dim, mask, scores):
    hopper = {"FLASH_ATTENTION_ARCH": "sm_90", "CUTE_DSL_ARCH": "sm_90a", "FLASH_ATTENTION_NUM_SMS": "132"}
    for name, value in hopper.items():
        monkeypatch.setenv(name, value)
    assert Flash4().unusable is None
    with FakeTensorMode():
        assert_shapes(Flash4(), "cuda", dim, mask, scores)
