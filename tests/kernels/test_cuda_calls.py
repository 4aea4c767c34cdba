"""The calls of the CUDA kernels, as far as a CPU can check them. `test_gpu.py` runs the real ones."""

import sys
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from sp_train.kernels import Scores, efficient, flash, select
from sp_train.kernels.check import CallKind, first_use_problem
from sp_train.kernels.cudnn import Cudnn
from sp_train.kernels.efficient import Efficient
from sp_train.kernels.flash_attn import Flash2, Flash3, Flash4
from sp_train.kernels.matmul import Matmul
from sp_train.kernels.torch_cuda import TorchCuda
from sp_train.planning.rehearsal.device import meta_accelerator
from tests.gpu import ragged
from tests.kernels.cases import MASKS, assert_blocks_add_up, assert_decodes, assert_dropout_right, assert_right
from tests.support import cuda_kernels
from tests.support.cuda_kernels import CALLS, GENERATOR, cuda_stand_ins
from tests.support.dense import segments_of

BF16 = torch.bfloat16


@pytest.fixture
def stand_ins(monkeypatch):
    with cuda_stand_ins(monkeypatch):
        yield


@pytest.fixture(params=[TorchCuda, Cudnn, Efficient, Flash2, Flash3, Flash4])
def kernel(request, stand_ins, monkeypatch):
    monkeypatch.setattr(efficient, "TILE", 200)
    return request.param().for_tiny_inputs()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [TorchCuda, Cudnn, Efficient], indirect=True)
@pytest.mark.parametrize("mask", MASKS)
def test_masks(kernel, mask):
    assert_right(kernel, MASKS[mask], heads=2, kv_heads=1, dim=8, dtype=BF16)


@pytest.mark.parametrize("kernel", [Flash2, Flash3, Flash4], indirect=True)
def test_each_package_is_told_each_bound(kernel):
    for left, right in product([None, 0, 5, 2**40], [None, 0, 3]):
        assert_right(kernel, segments_of([(1, 9), (20, 30)], left, right), heads=2, kv_heads=1, dim=8, dtype=BF16)


@pytest.mark.parametrize(("dim", "value_dim"), [(20, 12), (16, 3), (8, 24)])
def test_odd_widths_and_unaligned_views(kernel, dim, value_dim):
    assert_blocks_add_up(kernel, dim=dim, value_dim=value_dim, dtype=BF16)


@pytest.mark.parametrize("kernel", [Flash2, Flash3, Flash4], indirect=True)
def test_softcap(kernel):
    assert_right(kernel, segments_of([(30, 40)], None, 0), Scores(0.5, softcap=1.5), dtype=BF16)


@pytest.mark.parametrize("kernel", [TorchCuda, Flash2], indirect=True)
def test_dropout_leaves_the_generator_alone(kernel):
    state = GENERATOR.manual_seed(7).get_state()
    assert_dropout_right(kernel, dtype=BF16)
    assert torch.equal(GENERATOR.get_state(), state)


def test_the_check_at_first_use_passes_and_reaches_cudnn(kernel):
    assert first_use_problem(type(kernel)(), CallKind(torch.device("cpu"), BF16, 8, 8)) is None
    assert any(isinstance(call, tuple) for call in CALLS) == (kernel.name == "cudnn")


@pytest.mark.parametrize("kernel", [TorchCuda, Flash2, Flash3, Flash4], indirect=True)
def test_only_decoding_takes_the_single_query_path(kernel):
    assert_decodes(kernel, dtype=BF16)
    assert CALLS == ["single query"]
    assert_right(kernel, MASKS["decoding"], dtype=BF16)
    assert CALLS[1:] == ["flash", "flash"]


@pytest.mark.parametrize("kernel", [TorchCuda, Cudnn, Efficient], indirect=True)
def test_more_segments_than_a_cuda_grid_holds(kernel, monkeypatch):
    monkeypatch.setattr(flash.Flash, "most_segments", 2)
    monkeypatch.setattr(cuda_kernels, "MOST_BLOCKS", 4)
    assert_right(kernel, segments_of([(3, 5)] * 5 + [(130, 131), (4, 4)], None, 0), dtype=BF16)


@pytest.mark.parametrize("kernel", [TorchCuda, Cudnn, Efficient], indirect=True)
def test_more_elements_than_32_bits_address(kernel, monkeypatch):
    monkeypatch.setattr(flash.Flash, "most_elements", 200 * 2 * 16)
    monkeypatch.setattr(cuda_kernels, "MOST_OFFSET", 2 * 200 * 2 * 16)
    assert_right(kernel, segments_of([(9, 9), (450, 470)], None, 0), heads=2, kv_heads=1, dim=8, dtype=BF16)


def test_the_first_stage_of_the_gpu_script_passes_and_can_fail(stand_ins, monkeypatch):
    monkeypatch.setattr(ragged, "candidates", lambda *_: [Cudnn().for_tiny_inputs(), Flash3()])
    assert ragged.check_ragged_calls(1101, torch.device("cpu")) == ["cudnn", "flash3"]
    monkeypatch.setattr(flash, "dense", torch.Tensor.contiguous)
    with pytest.raises(AssertionError, match="misaligned"):
        ragged.check_ragged_calls(1101, torch.device("cpu"))


def test_the_check_at_first_use_finds_a_misaligned_lse(stand_ins, monkeypatch):
    monkeypatch.setattr(flash, "dense", torch.Tensor.contiguous)
    assert "a misaligned pointer" in first_use_problem(Cudnn(), CallKind(torch.device("cpu"), BF16, 8, 8))


@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (160, 160)])
def test_flash4_on_blackwell_gets_widths_that_it_has(monkeypatch, dim, value_dim):
    with cuda_stand_ins(monkeypatch, (10, 0)):
        assert_right(Flash4(), segments_of([(30, 40)], None, 0), dim=dim, value_dim=value_dim, dtype=BF16)


def test_the_memory_efficient_kernel_takes_fp32_and_wide_heads(stand_ins):
    assert_right(Efficient(), segments_of([(30, 40), (9, 9)], None, 0), dim=512, dtype=BF16)
    assert first_use_problem(Efficient(), CallKind(torch.device("cpu"), torch.float32, 20, 12)) is None


@pytest.mark.parametrize("mask", ["causal documents", "two-sided", "full"])
def test_matrix_products_take_wide_heads(stand_ins, mask):
    assert_right(Matmul().for_tiny_inputs(), MASKS[mask], dim=264, value_dim=40, dtype=BF16)


@pytest.mark.parametrize("kernel", [TorchCuda(), Cudnn(64, 128, 64)], ids=lambda kernel: kernel.name)
def test_torch_infers_the_same_shapes(kernel):
    """Its own `meta` functions, in place of our stand-ins. That of the memory-efficient backward is broken."""
    q, k = (torch.empty(333, heads, 16, dtype=BF16, device="meta") for heads in (4, 2))
    segments = segments_of([(33, 33), (300, 300)], None, 0)
    out, lse = kernel.forward(q, k, k, segments, Scores(1.0))
    grads = kernel.backward(q, q, k, k, out.to(BF16), lse, segments, Scores(1.0))
    assert [x.shape for x in (out, lse, *grads)] == [q.shape, q.shape[:2], q.shape, k.shape, k.shape]


def test_cudnn_takes_a_long_document_in_one_call_with_few_shapes_and_no_upload():
    with meta_accelerator() as meter:
        for tokens in range(100_000, 131_072, 499):
            q, before = torch.empty(tokens, 4, 128, dtype=BF16, device="meta"), meter.work
            select.select_kernel(q, q, Scores(1.0)).forward(
                q, q, q, segments_of([(tokens, tokens)], None, 0), Scores(1.0)
            )
            work = meter.work - before
            assert work.attention_seconds < 1.03 * work.ideal_attention_seconds and work.launches <= 7
    assert len(meter.cudnn_plans) <= 31 and not meter.work.uploads


@pytest.mark.parametrize(
    ("capability", "installed", "call", "expected"),
    [
        ((9, 0), (2, 3, 4), {}, "flash4 flash3 torch_cuda cudnn flash2 efficient"),
        ((9, 0), (2, 3, 4), {"dropout": 0.1}, "torch_cuda flash2"),
        ((9, 0), (2, 3), {"softcap": 30.0}, "flash3 flash2"),
        ((9, 0), (2, 3, 4), {"softcap": 30.0, "dropout": 0.1}, "reference"),
        ((9, 0), (), {}, "torch_cuda cudnn efficient"),
        ((9, 0), (3,), {"deterministic": True, "dim": 256}, "torch_cuda efficient"),
        ((9, 0), (), {"softcap": 30.0}, "reference"),
        ((9, 0), (2, 3, 4), {"bias": lambda rows, keys: None}, "reference"),
        ((9, 0), (2, 3, 4), {"dtype": torch.float32}, "efficient"),
        ((9, 0), (2, 3, 4), {"dim": 512}, "efficient matmul"),
        ((10, 0), (3, 4), {"dim": 256}, "flash4 torch_cuda efficient"),
        ((8, 0), (3, 4), {"dim": 256, "dropout": 0.1}, "torch_cuda"),
        ((8, 9), (2, 4), {"dim": 256, "dropout": 0.1}, "reference"),
        ((7, 5), (2, 4), {"dtype": torch.float16}, "efficient"),
        ((7, 5), (2, 4), {}, "reference"),
    ],
)
def test_the_candidates_on_a_gpu(monkeypatch, capability, installed, call, expected):
    call = dict(call)
    q = SimpleNamespace(device=torch.device("cuda", 0), dtype=call.pop("dtype", BF16), shape=(call.pop("dim", 128),))
    with cuda_stand_ins(monkeypatch, capability):
        for version, kernel in {2: Flash2(), 3: Flash3(), 4: Flash4()}.items():
            monkeypatch.setitem(select.KERNELS, kernel.name, kernel)
            if version not in installed:
                monkeypatch.setitem(sys.modules, kernel.module, None)
        assert [kernel.name for kernel in select.candidates(q, q, Scores(1.0, **call))] == expected.split()


def test_an_old_flash_attn_is_refused(monkeypatch):
    old = SimpleNamespace(**dict.fromkeys(Flash2.functions, lambda q, k, v, window_size: None))
    monkeypatch.setitem(sys.modules, Flash2.module, old)
    assert "older release" in Flash2().unusable
