"""The CUDA kernels on a real GPU. Needs only this package and pytest: `pytest -m gpu tests/kernels/test_gpu.py`."""

import pytest
import torch

from sp_train.kernels import Scores, select_kernel
from sp_train.kernels.check import THOROUGH, CallKind, compare
from sp_train.kernels.select import FUSED, KERNELS
from tests.kernels.cases import (
    MASKS,
    assert_blocks_add_up,
    assert_decodes,
    assert_dropout_right,
    assert_right,
    draw,
    kernel_results,
)
from tests.support.dense import segments_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

WITH_DROPOUT = "torch_cuda", "flash2", "reference"
BF16 = {"dtype": torch.bfloat16, "device": "cuda"}


def skip_if_refused(kernel, dim=64, **options):
    empty = torch.empty(0, 1, dim, **BF16)
    if reason := kernel.refuses(empty, empty, Scores(1.0, **options)):
        pytest.skip(f"{kernel.name} {reason}")
    return kernel


@pytest.fixture(params=[*FUSED["cuda"], "reference"])
def kernel(request):
    return skip_if_refused(KERNELS[request.param].for_tiny_inputs())


@pytest.mark.parametrize("mask", MASKS)
def test_masks(kernel, mask):
    assert_right(kernel, MASKS[mask], dim=64, **BF16)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim"),
    [
        (7, 1, 128, 128),
        (3, 3, 80, 80),
        (1, 1, 20, 12),
        (4, 2, 192, 128),
        (4, 2, 32, 96),
        (2, 1, 256, 256),
        (2, 1, 512, 512),
    ],
)
def test_heads_and_widths(kernel, heads, kv_heads, dim, value_dim):
    shape = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "value_dim": value_dim}
    assert_right(skip_if_refused(kernel, dim), MASKS["causal documents"], **shape, **BF16)


@pytest.mark.parametrize("mask", ["causal documents", "two-sided", "full"])
def test_matrix_products_take_wide_heads(mask):
    assert_right(skip_if_refused(KERNELS["matmul"].for_tiny_inputs(), dim=512), MASKS[mask], dim=512, **BF16)


def test_float16(kernel):
    assert_right(kernel, MASKS["sliding"], dim=64, dtype=torch.float16, device="cuda")


def test_softcap(kernel):
    assert_right(skip_if_refused(kernel, softcap=2.0), MASKS["sliding"], Scores(0.2, softcap=2.0), dim=64, **BF16)


def test_blocks_add_up(kernel):
    assert_blocks_add_up(kernel, dim=64, **BF16)


def test_dropout(kernel):
    assert_dropout_right(skip_if_refused(kernel, dropout=0.25), **BF16)


def test_deterministic(kernel):
    skip_if_refused(kernel, deterministic=True)
    segments, scores = segments_of([(4096, 4096)], None, 0), Scores(0.125, deterministic=True)
    inputs = draw(segments, dim=64, **BF16)
    first, *others = (kernel_results(kernel, *inputs, segments, scores) for _ in range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    assert not torch.are_deterministic_algorithms_enabled()


def test_never_waits_for_the_device(kernel):
    scores = Scores(0.125, dropout=0.1 * (kernel.name in WITH_DROPOUT))
    inputs = draw(MASKS["causal documents"], dim=64, **BF16)
    kernel_results(kernel, *inputs, MASKS["causal documents"], scores)  # compiles, where the kernel needs that
    torch.cuda.set_sync_debug_mode("error")
    try:
        kernel_results(kernel, *inputs, segments_of([(9, 9), (500, 1132)], None, 0), scores)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_checks_pass_a_sound_kernel(kernel):
    empty, state = torch.empty(0, 4, 64, **BF16), torch.cuda.get_rng_state()
    scores = Scores(1.0, dropout=0.1 * (kernel.name in WITH_DROPOUT))
    assert select_kernel(empty, empty, scores, kernel.name).name == kernel.name
    assert torch.equal(state, torch.cuda.get_rng_state())
    findings = compare(kernel, CallKind(empty.device, empty.dtype, 64, 64), THOROUGH.items())
    assert [finding for finding in findings if not finding.passed] == []


def test_decoding(kernel):
    assert_decodes(skip_if_refused(kernel, decoding=True), dim=64, **BF16)


def test_float32_runs_on_the_memory_efficient_kernel():
    empty = torch.empty(0, 4, 64, device="cuda")
    kernel = select_kernel(empty, empty, Scores(1.0))
    assert kernel.name == "efficient"
    findings = compare(kernel, CallKind(empty.device, empty.dtype, 64, 64), THOROUGH.items())
    assert max(finding.error for finding in findings) < 1e-5


def test_the_choice_is_measured_and_no_kernel_is_left_out(caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    empty = torch.empty(0, 4, 96, **BF16)
    with caplog.at_level("INFO", "sp_train"):
        select_kernel(empty, empty, Scores(1.0))
    assert [record.levelname for record in caplog.records] == ["INFO"]
    assert "torch_cuda" in caplog.text and " ms" in caplog.text
