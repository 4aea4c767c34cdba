"""A simulated accelerator, installed as the real torch-npu is: with this folder on the path, `import torch` loads it.

Its memory is the host's, so it computes real values. Otherwise it behaves as a GPU or an NPU does:

    device.cpp      memory that starts as NaN, and a device type for which autograd runs backward on threads of its own
    operators.py    every operator refuses mixed devices, and each wait for the device is logged
    attention.py    Ascend's attention operators
    npu.py          `torch.npu`, with a random generator of its own
    hccl.py         a process group that refuses host tensors

Transformers, Accelerate and DeepSpeed therefore take the paths that they take on Ascend.
"""

import os

import torch

__version__ = "2.14.0"


def autoload():
    if hasattr(torch, "npu"):
        return
    torch.ops.load_library(os.environ["SP_TRAIN_SIMULATED_LIBRARY"])
    torch.utils.rename_privateuse1_backend("npu")
    from . import hccl, npu, operators

    torch._register_device_module("npu", npu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    operators.register()
    hccl.register()
    globals()["npu_fusion_attention"] = torch.ops.npu.npu_fusion_attention  # transformers imports it
