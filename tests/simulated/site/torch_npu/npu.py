"""`torch.npu`: what PyTorch, Accelerate and DeepSpeed ask of it."""

import sys
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import torch

Stream, Event, random = torch.Stream, torch.Event, sys.modules[__name__]
_initialized = True


def _index(device):
    index = device if isinstance(device, int) or device is None else torch.device(device).index
    return current_device() if index is None else index


def device(device):
    return torch.accelerator.device_index(_index(device))


def set_device(device):
    torch.accelerator.set_device_index(_index(device))


def current_device():
    return torch._C._accelerator_getDeviceIndex()


def current_stream(device=None):
    return torch.accelerator.current_stream(_index(device))


def stream(stream):
    return nullcontext()


def synchronize(device=None):
    from .operators import log_wait

    log_wait("synchronize")


@cache
def generator():
    return torch.Generator("npu")


def manual_seed(seed):
    generator().manual_seed(seed)


def initial_seed():
    return generator().initial_seed()


def get_rng_state(device=None):
    return generator().get_state()


def set_rng_state(state, device=None):
    generator().set_state(state)


def get_rng_state_all():
    return [get_rng_state()]


def set_rng_state_all(states):
    set_rng_state(states[0])


def memory_allocated(device=None):
    return torch.ops.simulated.held()


def max_memory_allocated(device=None):
    return torch.ops.simulated.peak(False)


def mem_get_info(device=None):
    total = get_device_properties().total_memory
    return total - memory_allocated(), total


def reset_peak_memory_stats(device=None):
    torch.ops.simulated.peak(True)


def _typed(dtype):
    return lambda values: torch.tensor(values, dtype=dtype, device="npu")


def _constant(value):
    return lambda *args, **kwargs: value


ByteTensor, FloatTensor, LongTensor = map(_typed, (torch.uint8, torch.float32, torch.int64))
default_stream, manual_seed_all = current_stream, manual_seed
memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
is_available = is_initialized = is_bf16_supported = _constant(True)
_is_in_bad_fork = is_current_stream_capturing = _constant(False)
empty_cache = _constant(None)
device_count = _constant(4)
memory_stats = _constant({})
get_device_name = _constant("a simulated NPU")
get_device_properties = _constant(SimpleNamespace(name=get_device_name(), total_memory=64 * 2**30))
get_amp_supported_dtype = _constant([torch.float16, torch.bfloat16])
