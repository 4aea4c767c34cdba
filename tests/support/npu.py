"""Runs the Ascend kernel on CPU tensors, over the emulator."""

import sys
from contextlib import contextmanager
from types import ModuleType
from unittest.mock import patch

import torch

from sp_train.kernels import select
from sp_train.kernels.ascend import Ascend, Limits
from sp_train.kernels.check import first_use_problem
from tests.support.npu_operators import Operators
from tests.support.npu_schemas import OPERATORS, fetch_wheel, register, running

__all__ = ["OPERATORS", "emulated_npu", "fetch_wheel", "no_torch_cuda"]


@contextmanager
def no_torch_cuda():
    """Fails if sp_train reads any attribute of `torch.cuda` or `torch.backends.cuda`."""
    touched = []

    class Watched(ModuleType):
        def __getattribute__(self, name):
            caller = sys._getframe(1)
            if caller.f_globals.get("__name__", "").startswith("sp_train"):
                touched.append(f"{caller.f_code.co_filename}:{caller.f_lineno} reads {name}")
            return super().__getattribute__(name)

    modules = {module: type(module) for module in (torch.cuda, torch.backends.cuda)}
    try:
        for module in modules:
            module.__class__ = Watched
        yield
    finally:
        for module, original in modules.items():
            module.__class__ = original
    assert not touched, f"the Ascend path used CUDA: {touched}"


@contextmanager
def emulated_npu(limits=None, float64=False):
    """Inside, CPU tensors get the Ascend kernel. Yields the emulator, whose `calls` names each operator that ran.

    `limits` shrinks both the kernel's and the emulator's, so that small calls are split. `float64` lifts the one
    limit that stands in the way of exact comparisons.
    """
    register()
    operators, kernel = Operators(), Ascend()
    kernel.device_type = "cpu"
    if limits:
        kernel.limits = Limits(**limits)
        operators.max_tokens, operators.max_segments, operators.max_heads, _ = kernel.limits
    if float64:
        kernel.dtypes, operators.dtypes = (*kernel.dtypes, torch.float64), (*operators.dtypes, torch.float64)
    kernels = {"ascend": kernel, "reference": select.KERNELS["reference"]}  # reaching for flash-attn fails
    running.append(operators)
    try:
        with (
            patch.dict(select.KERNELS, kernels, clear=True),
            patch.dict(select.FUSED, cpu=("ascend",)),
            no_torch_cuda(),
        ):
            yield operators
    finally:
        running.pop()
        first_use_problem.cache_clear()
