"""The Ascend kernel on the emulator, and the emulator's own strictness."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings

from sp_train.comm import device
from sp_train.kernels import Kernel, Scores
from sp_train.kernels.select import KERNELS
from tests.kernels.cases import MASKS, assert_blocks_add_up, assert_right, draw
from tests.kernels.test_cpu import any_segments, any_shape
from tests.support.dense import dense_results, segments_of
from tests.support.npu import emulated_npu, no_torch_cuda
from tests.support.npu_operators import COMPRESSED_MASK, OperatorError

pytestmark = pytest.mark.ascend


@pytest.fixture
def npu():
    with emulated_npu() as operators:
        yield operators


@pytest.mark.parametrize("mask", MASKS)
def test_masks_take_one_call_each_way(npu, mask):
    assert_right(KERNELS["ascend"], MASKS[mask], dim=8, dtype=torch.bfloat16)
    assert npu.calls == ["npu_fusion_attention", "npu_fusion_attention_grad"]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(any_segments(), any_shape)
def test_calls_past_the_limits_are_split(segments, shape):
    with emulated_npu({"tokens": 25, "segments": 2, "heads": 2}, float64=True):
        assert_right(KERNELS["ascend"], segments, **shape)


@pytest.mark.parametrize(("documents", "heads", "kv_heads"), [(1030, 2, 1), (2, 260, 2), (2, 260, 1)])
def test_the_real_limits(npu, documents, heads, kv_heads):
    segments = segments_of([(1, 2)] * documents)
    assert_right(KERNELS["ascend"], segments, heads=heads, kv_heads=kv_heads, dim=8, dtype=torch.float16)
    assert npu.calls.count("npu_fusion_attention") == 2


def test_blocks_add_up(npu):
    assert_blocks_add_up(KERNELS["ascend"], dtype=torch.bfloat16)
    assert "npu_attention_update" in npu.calls


@pytest.mark.parametrize(
    ("width", "grad", "fused"), [(8, False, True), (12, False, False), (520, False, False), (8, True, False)]
)
def test_merge_uses_the_operator_where_it_may(npu, width, grad, fused):
    torch.manual_seed(0)
    out, lse = torch.randn(2, 6, 3, width), torch.randn(2, 3, 6).mT
    for part, rows in enumerate([slice(0, 2), slice(1, 3)]):  # row 1 has no keys on either side
        out[part, rows], lse[part, rows] = 0.0, -torch.inf
    parts = out[0].requires_grad_(grad), lse[0], out[1].bfloat16(), lse[1]
    wanted = Kernel.merge(None, *map(torch.clone, parts))
    torch.testing.assert_close(KERNELS["ascend"].merge(*parts), wanted)
    assert bool(npu.calls) == fused


@pytest.mark.parametrize(
    ("dtype", "dim", "options", "reason"),
    [
        (torch.float64, 8, {}, "float32"),
        (torch.float32, 769, {}, "768"),
        (torch.float32, 8, {"softcap": 1.0}, "soft-capping"),
        (torch.float32, 8, {"dropout": 0.1}, "dropout"),
    ],
)
def test_refusals(npu, dtype, dim, options, reason):
    empty = torch.empty(0, 1, dim, dtype=dtype)
    assert reason in KERNELS["ascend"].refuses(empty, empty, Scores(1.0, **options))


def test_device_choice_and_memory_figures_leave_cuda_alone(monkeypatch):
    npu, waited = SimpleNamespace(type="npu"), []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: npu)
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    monkeypatch.setattr(torch, "npu", SimpleNamespace(max_memory_allocated=lambda device: 123), raising=False)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    with no_torch_cuda():
        assert (device.device_type(), device.backend_name(), device.peak_memory(npu)) == ("npu", "hccl", 123)
        device.synchronize(npu)
    assert waited == [npu]


def test_the_watch_on_cuda_sees_a_use():
    with pytest.raises(AssertionError, match="is_available"), no_torch_cuda():
        eval("torch.cuda.is_available()", {"__name__": "sp_train.anywhere", "torch": torch})


class TestTheEmulatorKeepsTheTraps:
    lengths = ((3, 5), (4, 4))

    def attend(self, **options):
        _, q, k, v = draw(segments_of(self.lengths), dtype=torch.float32)
        ends = {"actual_seq_qlen": [3, 7], "actual_seq_kvlen": [5, 9]}
        out, peak, total, *_ = torch.ops.npu.npu_fusion_attention(q, k, v, 4, "TND", **ends | options)
        return out, (peak + total.log())[..., 0]

    def dense(self, right=None):
        segments = segments_of(self.lengths, None, right)
        results = dense_results(*draw(segments), segments, Scores(1.0), dtype=torch.float32)
        return results["out"], results["lse"]

    def test_no_mask_means_no_causality_and_the_scale_is_one(self, npu):
        torch.testing.assert_close(self.attend(sparse_mode=3, softmax_layout="TND"), self.dense())

    def test_true_means_hidden(self, npu):
        torch.testing.assert_close(self.attend(sparse_mode=3, atten_mask=COMPRESSED_MASK)[0], self.dense(0)[0])
        with pytest.raises(OperatorError, match="compressed mask"):
            self.attend(sparse_mode=3, atten_mask=~COMPRESSED_MASK)

    def test_statistics_are_head_major_in_each_sequence(self, npu):
        lse = self.dense()[1]
        torch.testing.assert_close(self.attend()[1].flatten(), torch.cat([lse[:3].T.flatten(), lse[3:].T.flatten()]))

    @pytest.mark.parametrize(
        ("options", "error"),
        [
            ({"pre_tokens": 3}, "pre_tokens"),
            ({"scale_value": 0.5}, "scale_value"),
            ({"actual_seq_qlen": None}, "both lists"),
            ({"actual_seq_qlen": [0, 3, 7], "actual_seq_kvlen": [0, 5, 9]}, "leading 0"),
            ({"actual_seq_qlen": [6, 7], "sparse_mode": 3, "atten_mask": COMPRESSED_MASK}, "no keys"),
        ],
    )
    def test_wrong_calls_raise(self, npu, options, error):
        with pytest.raises(RuntimeError, match=error):
            self.attend(**options)
