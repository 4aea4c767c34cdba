"""The device that this process computes on: an Ascend NPU, an NVIDIA GPU or the CPU."""

import resource
import sys

import torch
import torch.distributed as dist

_BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}


def device_type() -> str:
    """One of "npu", "cuda" and "cpu". A job that was started on gloo stays on the CPU, whatever the machine has."""
    if dist.is_initialized() and dist.get_backend() == "gloo":
        return "cpu"
    # torch loads an installed torch_npu by itself, which adds torch.npu. Asking it first keeps Ascend off torch.cuda.
    for kind in ("npu", "cuda"):
        if hasattr(torch, kind) and getattr(torch, kind).is_available():
            return kind
    return "cpu"


def current_device() -> torch.device:
    kind = device_type()
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, getattr(torch, kind).current_device())


def backend_name() -> str:
    """The torch.distributed backend for this kind of device."""
    return _BACKENDS[device_type()]


def synchronize() -> None:
    """Waits for the work that is queued on the device."""
    getattr(torch, device_type()).synchronize()


def peak_memory() -> int:
    """The most bytes held so far: by tensors on an accelerator, or by the whole process on a CPU."""
    kind = device_type()
    if kind != "cpu":
        return getattr(torch, kind).max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
