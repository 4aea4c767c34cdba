"""The peak of the tensor bytes that a piece of code adds. It does not depend on the allocator or the machine's load."""

import gc

import torch

from sp_train.planning.meters import LiveTensors


def peak_bytes(function, device):
    """The most that `function()` holds on `device` at any time, above what was there before."""
    return _watch(function, device)[0]


def held_bytes(function, device):
    """What the result of `function()` keeps alive on `device`."""
    return _watch(function, device)[1]


def _watch(function, device):
    if device.type == "cpu":
        with LiveTensors() as tensors:
            _result = function()
        return tensors.peak["cpu"], tensors.live["cpu"]
    module = torch.get_device_module(device)
    gc.collect()  # or an earlier run's garbage could be freed meanwhile, and hide as much
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    _result = function()
    return module.max_memory_allocated() - before, module.memory_allocated() - before
