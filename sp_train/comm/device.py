"""The device of a job that has no tensors yet: an Ascend NPU, an NVIDIA GPU or the CPU. Where it has some, ask them."""

import resource
import sys

import torch
import torch.distributed as dist

_BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}


def device_type() -> str:
    """One of "npu", "cuda" and "cpu". A job that was started on gloo stays on the CPU, whatever the machine has."""
    if dist.is_initialized() and dist.get_backend() == "gloo":
        return "cpu"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator is not None and accelerator.type in _BACKENDS else "cpu"


def current_device() -> torch.device:
    kind = device_type()
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, torch.accelerator.current_device_index())


def wire_device(handle: dist.ProcessGroup | None) -> torch.device:
    """Where a message that was made on the host has to be, for this process group to carry it."""
    on_host = not isinstance(handle, dist.ProcessGroup) or "gloo" in dist.get_backend(handle)
    return torch.device("cpu") if on_host else current_device()


def backend_name() -> str:
    """The torch.distributed backend for this kind of device."""
    return _BACKENDS[device_type()]


def synchronize(device: torch.device | None = None) -> None:
    """Waits for the work that is queued on the device."""
    device = device or current_device()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def total_memory() -> int:
    """The bytes that this rank's accelerator has."""
    device = current_device()
    return torch.get_device_module(device).get_device_properties(device).total_memory


def peak_memory(device: torch.device | None = None) -> int:
    """The most bytes held so far: by tensors on an accelerator, or by the whole process on a CPU."""
    device = device or current_device()
    if device.type != "cpu":
        return getattr(torch, device.type).max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
