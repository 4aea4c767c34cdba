"""The peak of the tensor bytes that a piece of code adds. It does not depend on the allocator or the machine's load."""

import gc
import threading
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensors(TorchDispatchMode):
    """Follows each storage from the operator that makes it until it is freed. An operator's own scratch is unseen.

    The profiler's allocation events would not do: they miss the buffers that gloo's threads free.
    """

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self._known, self._lock = set(), threading.RLock()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {id(storage) for storage in _storages((args, kwargs))}
        with self._lock:
            for storage in _storages(result):
                if id(storage) not in given and id(storage) not in self._known:
                    self._known.add(id(storage))
                    self.live += storage.nbytes()
                    weakref.finalize(storage, self._forget, id(storage), storage.nbytes())
            self.peak = max(self.peak, self.live)
        return result

    def _forget(self, key, size):
        with self._lock:
            self._known.remove(key)
            self.live -= size


def _storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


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
        return tensors.peak, tensors.live
    module = torch.get_device_module(device)
    gc.collect()  # or an earlier run's garbage could be freed meanwhile, and hide as much
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    _result = function()
    return module.max_memory_allocated() - before, module.memory_allocated() - before
