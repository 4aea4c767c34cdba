"""Every strategy equals dense fp64 attention, in its output and all gradients, on seeded draws of every option."""

import pytest
import torch

from tests.operator.cases import MASKS
from tests.operator.parity import check_parity


@pytest.mark.parametrize(("world", "draws"), [(1, 20), (2, 80), (3, 50), (4, 60), (8, 12)])
def test_every_option(ranks, world, draws):
    ranks(world, check_parity, "auto", range(draws))


@pytest.mark.parametrize("kernel", ["torch_cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_kernel(ranks, kernel, dtype):
    ranks(2, check_parity, kernel, range(100, 115), MASKS, dtype)
