"""Every strategy equals dense fp64 attention, in its output and all gradients, on seeded draws of every option."""

import pytest
import torch

from tests.operator.cases import MASKS
from tests.operator.parity import check_parity


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


DRAWS = [(2, range(10)), (4, range(10, 14)), slow(1, range(20)), slow(2, range(14, 44))]
DRAWS += [slow(3, range(44, 60)), slow(4, range(60, 80)), slow(8, range(80, 83))]


@pytest.mark.parametrize(("world", "seeds"), DRAWS, ids=str)
def test_every_option(ranks, world, seeds):
    ranks(world, check_parity, "auto", seeds)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["torch_cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_kernel(ranks, kernel, dtype):
    ranks(2, check_parity, kernel, range(100, 110), MASKS, dtype)
