"""Registers the emulator of Ascend's operators behind the schemas of the real torch-npu wheel."""

import re
import subprocess
import sys
import tempfile
import zipfile
from functools import cache, partial
from pathlib import Path

import torch

from tests.support.npu_operators import Operators

VERSION = "2.14.0"
WHEEL = (
    Path(__file__).parents[2] / ".cache" / "torch-npu" / f"torch_npu-{VERSION}-cp311-cp311-manylinux_2_28_x86_64.whl"
)
OPERATORS = ("npu_fusion_attention", "npu_fusion_attention_grad", "npu_attention_update")

running: list[Operators] = []  # the last one serves the calls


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
    running[-1].calls.append(name)
    return getattr(running[-1], name)(**defaults | positional | kwargs)
