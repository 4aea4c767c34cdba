"""Runs the Ascend kernel on CPU tensors: the emulator, registered behind the schemas of the real torch-npu wheel."""

import re
import subprocess
import sys
import tempfile
import zipfile
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch

from sp_train.kernels import select
from sp_train.kernels.ascend import Ascend, Limits
from sp_train.kernels.check import first_use_problem
from tests.support.npu_operators import Operators

VERSION = "2.14.0"
WHEEL = (
    Path(__file__).parents[2] / ".cache" / "torch-npu" / f"torch_npu-{VERSION}-cp311-cp311-manylinux_2_28_x86_64.whl"
)
OPERATORS = ("npu_fusion_attention", "npu_fusion_attention_grad", "npu_attention_update")

_running: list[Operators] = []


def fetch_wheel():
    """Only ever read. Installed without CANN, it would break `import torch`."""
    if not WHEEL.exists():
        WHEEL.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WHEEL.parent) as folder:
            target = ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux_2_28_x86_64"]
            download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, *target]
            subprocess.run([*download, f"torch-npu=={VERSION}"], check=True)
            Path(folder, WHEEL.name).replace(WHEEL)
    return WHEEL


@cache
def register():
    with zipfile.ZipFile(fetch_wheel()) as wheel:
        declarations = wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    library = torch.library.Library("npu", "FRAGMENT")
    for name in OPERATORS:
        (schema,) = re.findall(rf"func: ({name}\(.*)", declarations)
        library.define(schema)
        library.impl(name, partial(_dispatch, name), "CPU")
    return library  # the operators live as long as it does


def _dispatch(name, *args, **kwargs):
    arguments = getattr(torch.ops.npu, name).default._schema.arguments
    defaults = {argument.name: argument.default_value for argument in arguments}
    positional = {argument.name: value for argument, value in zip(arguments, args, strict=False)}
    _running[-1].calls.append(name)
    return getattr(_running[-1], name)(**defaults | positional | kwargs)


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
    _running.append(operators)
    try:
        with (
            patch.dict(select.KERNELS, kernels, clear=True),
            patch.dict(select.FUSED, cpu=("ascend",)),
            no_torch_cuda(),
        ):
            yield operators
    finally:
        _running.pop()
        first_use_problem.cache_clear()
