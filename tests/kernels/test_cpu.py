"""The reference kernel and PyTorch's CPU kernel, against dense attention."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from sp_train.kernels import Scores, torch_cpu
from sp_train.kernels.band import length
from sp_train.kernels.reference import Reference
from sp_train.kernels.torch_cpu import TorchCpu
from tests.kernels.cases import (
    MASKS,
    assert_blocks_add_up,
    assert_decodes,
    assert_dropout_right,
    assert_right,
    draw,
    kernel_results,
)
from tests.support.dense import segments_of, visible

each_kernel = pytest.mark.parametrize("kernel", [TorchCpu(), Reference()], ids=lambda kernel: kernel.name)


@st.composite
def any_segments(draw):
    left, right = (draw(st.none() | st.just(0) | st.integers(0, 30)) for _ in range(2))
    sizes = draw(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=4))
    return segments_of([(q, k if right is None else max(k, q - right)) for q, k in sizes], left, right)


any_shape = st.builds(
    lambda kv_heads, group, **widths: {"heads": kv_heads * group, "kv_heads": kv_heads, **widths},
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    dim=st.sampled_from([1, 5, 8]),
    value_dim=st.sampled_from([1, 8, 11]),
)


@each_kernel
@pytest.mark.parametrize("mask", MASKS)
def test_masks(kernel, mask):
    assert_right(kernel, MASKS[mask], dim=8)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(any_segments(), any_shape)
def test_any_mask_cut_into_small_tiles(segments, shape):
    assert_right(Reference(tile=7), segments, **shape)
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {"EDGE_QUERIES": 3, "CLEAR_KEYS": 4, "PART_SIDE": 12}.items():
            patch.setattr(torch_cpu, name, size)
        assert_right(TorchCpu(), segments, **shape)


@each_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_lower_precision(kernel, dtype):
    assert_right(kernel, MASKS["causal rectangle"], dtype=dtype)


@each_kernel
def test_blocks_add_up(kernel):
    assert_blocks_add_up(kernel)


@each_kernel
def test_the_gradient_of_a_sum(kernel):
    segments = segments_of([(9, 9)], None, 0)
    dout, *inputs = draw(segments)
    expanded = dout.new_ones(()).expand_as(dout)  # all strides are 0
    results = (kernel_results(kernel, x, *inputs, segments, Scores(0.3)) for x in (expanded, expanded.contiguous()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("bias_heads", [1, 4])
def test_softcap_and_a_bias_that_hides_whole_rows(bias_heads):
    segments = segments_of([(20, 25), (17, 17)], 12, 3)
    bias = torch.randn(bias_heads, 37, 42, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    bias[bias > 0.5] = bias[0, 3] = bias[:, 30] = -torch.inf
    assert_right(Reference(tile=8), segments, Scores(0.4, softcap=1.5, bias=lambda rows, keys: bias[:, rows, keys]))


@each_kernel
def test_decoding(kernel):
    assert_decodes(kernel, dim=8, value_dim=12, dtype=torch.bfloat16)


def test_dropout():
    assert_dropout_right(Reference(tile=16))


@each_kernel
def test_nothing_is_n_by_n(kernel):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            tensors = result if isinstance(result, tuple | list) else [result]
            self.elements = max([self.elements, *(x.numel() for x in tensors if torch.is_tensor(x))])
            return result

    segments = segments_of([(3000, 3000)], 2000, 0)
    with Largest() as largest:
        kernel_results(kernel, *draw(segments, 1, 1, dim=4, dtype=torch.float32), segments, Scores(0.5))
    assert 0 < largest.elements <= 512 * 512


@pytest.mark.parametrize(
    ("segments", "most"),
    [(segments_of([(4096, 4096)], None, 0), 1.04), (segments_of([(4096, 4096)], 1023, 0), 1.13)],
)
def test_the_cpu_kernel_skips_hidden_keys(segments, most):
    tiles = [tile for strip in torch_cpu._strips(segments) for tile in torch_cpu._cover(strip)]
    area = sum(length(tile.queries) * length(tile.keys) for tile in tiles)
    assert area <= most * visible(segments).sum()


def test_single_queries_with_equally_many_keys():
    assert_right(TorchCpu(), segments_of([(1, 7)] * 3, None, 0), dim=16, value_dim=8)
