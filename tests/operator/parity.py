"""The strategy parity suite. It takes a kernel's name, so that every kernel can be put through all of it.

Call these on every rank: `ranks(4, check_parity, "reference", range(20))`.
"""

import torch
import torch.distributed as dist

import sp_train
from tests.operator.cases import EVERYTHING, STRATEGIES, computed, draw, expected

# Of the error's norm, relative to the norm of the right result. For fp32 this is the project's meaning of "exact".
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def check_parity(kernel, seeds, features=EVERYTHING, dtype=torch.float64):
    """Each seed's case, on every strategy, equals dense fp64 attention in its output and all gradients.

    `cases.MASKS` are the features for a kernel without soft-capping and bias.
    """
    for seed in seeds:
        sp_train.enable(kernel=kernel, head_chunks=(None, 2, 3)[seed % 3])
        check_case(draw(seed, dist.get_world_size(), features), dtype)


def check_case(case, dtype=torch.float64, strategies=STRATEGIES):
    right = expected(case, dtype)
    whole = sum(x.norm() for x in right.values())
    for strategy in strategies:
        for name, result in computed(case, dtype, strategy=strategy).items():
            assert result.shape == right[name].shape, f"{name} under {strategy} in {case}"
            error, norm = (result - right[name]).norm(), right[name].norm()
            # Where each query sees one key, dq and dk are zero by cancellation, and have no norm of their own.
            allowed = TOLERANCE[dtype] * (norm + whole / 100 if norm > 1e-12 * whole else whole)
            assert error <= allowed, f"{name} under {strategy} is off by {error:.3g}, over {allowed:.3g}, in {case}"
