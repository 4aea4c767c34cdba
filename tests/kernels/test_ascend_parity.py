"""The whole strategy parity suite on the Ascend kernel. The emulator also fails any use of `torch.cuda`."""

import pytest
import torch

from tests.operator.cases import EVERYTHING, MASKS
from tests.operator.parity import check_parity
from tests.support.npu import OPERATORS, emulated_npu, fetch_wheel

pytestmark = pytest.mark.ascend

FUSED = MASKS | {"value_dim"}


def parity_on_the_emulator(kernel, seeds, features, dtype, limits=None):
    with emulated_npu(limits, float64=dtype == torch.float64) as npu:
        check_parity(kernel, seeds, features, dtype)
    return set(npu.calls)


@pytest.fixture(autouse=True, scope="module")
def wheel():
    fetch_wheel()  # once, and not on every rank


@pytest.mark.parametrize(("world", "draws"), [(1, 8), (2, 30), (3, 12), (4, 16), (8, 3)])
def test_every_option(ranks, world, draws):
    """Draws with soft-capping or a bias fall to the reference kernel, as they do on an NPU."""
    used = ranks(
        world, parity_on_the_emulator, "auto", range(100 * world, 100 * world + draws), EVERYTHING, torch.float64
    )
    assert set().union(*used) >= set(OPERATORS if world > 1 else OPERATORS[:2])  # one rank need not merge


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_in_the_dtypes_of_the_device(ranks, dtype):
    assert all(ranks(2, parity_on_the_emulator, "ascend", range(100, 106), FUSED, dtype))


def test_with_calls_that_must_be_split(ranks):
    limits = {"tokens": 9, "segments": 2, "heads": 4}
    assert all(ranks(2, parity_on_the_emulator, "ascend", range(200, 204), FUSED, torch.float64, limits))
