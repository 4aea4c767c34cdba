"""Builds the simulated device, and says how a process gets it."""

import hashlib
import os
import subprocess
from pathlib import Path

import torch

from tests.support.npu_schemas import fetch_wheel

ROOT, SITE = Path(__file__).parents[2], Path(__file__).parent / "site"


def environment():
    """The variables with which a new process has the device. The first call compiles it."""
    source, package = SITE / "torch_npu" / "device.cpp", Path(torch.__file__).parent
    version = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library = ROOT / ".cache" / "simulated" / f"{version}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        paths = [f"-I{package / 'include'}", f"-L{package / 'lib'}", "-lc10", "-ltorch_cpu"]
        subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", "-o", library, source, *paths], check=True)
    fetch_wheel()  # for the schemas of Ascend's operators
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), str(ROOT), os.getenv("PYTHONPATH")])),
        "SP_TRAIN_SIMULATED_LIBRARY": str(library),
        "ASCEND_HOME_PATH": str(SITE),  # DeepSpeed looks there for the version of CANN
        "DS_ACCELERATOR": "npu",
    }
