"""The calls of the CUDA kernels, as far as a CPU can check them. `test_gpu.py` runs the real ones."""

import sys
from types import SimpleNamespace

import pytest
import torch

from sp_train.kernels import Scores, select
from sp_train.kernels.flash_attn import Flash2, Flash4
from sp_train.kernels.torch_cuda import TorchCuda
from tests.kernels.cases import MASKS, assert_blocks_add_up, assert_dropout_right, assert_right
from tests.support.cuda_kernels import GENERATOR, cuda_stand_ins
from tests.support.dense import segments_of

BF16 = torch.bfloat16


@pytest.fixture
def stand_ins(monkeypatch):
    with cuda_stand_ins(monkeypatch):
        yield


@pytest.fixture(params=[TorchCuda, Flash2, Flash4])
def kernel(request, stand_ins):
    return request.param()


@pytest.mark.parametrize("mask", [name for name in MASKS if name not in ("causal square", "causal rectangle")])
def test_masks(kernel, mask):
    assert_right(kernel, MASKS[mask], heads=2, kv_heads=1, dim=8, dtype=BF16)


@pytest.mark.parametrize(("dim", "value_dim"), [(20, 12), (16, 3), (8, 24)])
def test_odd_widths_and_unaligned_views(kernel, dim, value_dim):
    assert_blocks_add_up(kernel, dim=dim, value_dim=value_dim, dtype=BF16)


@pytest.mark.parametrize("kernel", [Flash2, Flash4], indirect=True)
def test_softcap(kernel):
    assert_right(kernel, segments_of([(30, 40)], None, 0), Scores(0.5, softcap=1.5), dtype=BF16)


@pytest.mark.parametrize("kernel", [TorchCuda, Flash2], indirect=True)
def test_dropout_leaves_the_generator_alone(kernel):
    state = GENERATOR.manual_seed(7).get_state()
    assert_dropout_right(kernel, dtype=BF16)
    assert torch.equal(GENERATOR.get_state(), state)


@pytest.mark.parametrize(
    ("capability", "installed", "call", "expected"),
    [
        ((9, 0), (2, 4), {}, "flash4"),
        ((9, 0), (2, 4), {"dropout": 0.1}, "torch_cuda"),
        ((9, 0), (2,), {"softcap": 30.0}, "flash2"),
        ((9, 0), (2, 4), {"softcap": 30.0, "dropout": 0.1}, "reference"),
        ((9, 0), (), {}, "torch_cuda"),
        ((9, 0), (), {"softcap": 30.0}, "reference"),
        ((9, 0), (2, 4), {"bias": lambda rows, keys: None}, "reference"),
        ((9, 0), (2, 4), {"dtype": torch.float32}, "reference"),
        ((9, 0), (2, 4), {"dim": 264}, "reference"),
        ((10, 0), (4,), {"dim": 160}, "torch_cuda"),
        ((8, 0), (2, 4), {"dim": 256, "dropout": 0.1}, "torch_cuda"),
        ((8, 9), (2, 4), {"dim": 256, "dropout": 0.1}, "reference"),
        ((7, 5), (2, 4), {}, "reference"),
    ],
)
def test_the_choice_on_a_gpu(monkeypatch, capability, installed, call, expected):
    call = dict(call)
    q = SimpleNamespace(device=torch.device("cuda", 0), dtype=call.pop("dtype", BF16), shape=(call.pop("dim", 128),))
    with cuda_stand_ins(monkeypatch, capability):
        for version, kernel in {2: Flash2(), 4: Flash4()}.items():
            monkeypatch.setitem(select.KERNELS, kernel.name, kernel)
            if version not in installed:
                monkeypatch.setitem(sys.modules, kernel.module, None)
        assert select.choose(q, q, Scores(1.0, **call), "auto").name == expected


def test_an_old_flash_attn_is_refused(monkeypatch):
    old = SimpleNamespace(**dict.fromkeys(Flash2.functions, lambda q, k, v, window_size: None))
    monkeypatch.setitem(sys.modules, Flash2.module, old)
    assert "older release" in Flash2().unusable
