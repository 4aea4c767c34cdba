"""Time, traffic and profiles. Every rank calls each meter, and gets the figure of the busiest rank."""

import time
from collections import Counter
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch.autograd import DeviceType
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sp_train.comm.device import current_device, synchronize

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
KINDS = {  # words in an operator's name; the first kind that matches counts
    "attention": ("flash", "scaled_dot_product", "attention"),
    "collectives": ("c10d", "gloo", "nccl", "record_param_comms"),
    "matrix products": ("::mm", "::addmm", "::bmm"),
    "softmax and loss": ("softmax", "nll_loss"),
    "copies": ("copy_", "::cat", "::index", "fill_", "zero_"),
}


def busiest(value):
    values = torch.tensor([float(value)], device=current_device())
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def mean(tensor):
    total = tensor.detach().to(current_device(), torch.float32, copy=True)
    dist.all_reduce(total)
    return total / dist.get_world_size()


def seconds(function, clock):
    busiest(0)  # a barrier that waits for the device too
    start = CLOCKS[clock]()
    function()
    synchronize()
    return busiest(CLOCKS[clock]() - start)


def interleaved(functions, rounds, clock):
    """Each function's seconds in each round. The order turns, so that a drift of the machine meets all alike."""
    names, times = list(functions), {name: [] for name in functions}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(seconds(functions[name], clock))
    return times


def profile(function):
    """This rank's seconds in each kind of operator: on the device if there is one. Waiting is not counted on a CPU."""
    with torch.profiler.profile() as profiler:
        function()
        synchronize()
    on_cpu, spent = current_device().type == "cpu", Counter()
    for event in profiler.key_averages():
        if event.device_type == DeviceType.CPU:
            kind = next((kind for kind, words in KINDS.items() if any(word in event.key for word in words)), "other")
            spent[kind] += (event.self_cpu_time_total if on_cpu else event.self_device_time_total) / 1e6
    return {kind: spent[kind] for kind in (*KINDS, "other")}


class Traffic(TorchDispatchMode):
    """Counts the collectives inside a model's layers, forward and backward, and the bytes that other ranks send."""

    def __init__(self, decoder):
        super().__init__()
        self.collectives = self.received = 0
        self._decoder, self._inside, self._hooks = decoder, False, ExitStack()

    def __enter__(self):
        def enter(*_):
            self._inside = True

        def leave(_, inputs):
            self._inside = False
            inputs[0].register_hook(enter)

        self._hooks.enter_context(self._decoder.layers[0].register_forward_pre_hook(enter))
        self._hooks.enter_context(self._decoder.norm.register_forward_pre_hook(leave))
        return super().__enter__()

    def __exit__(self, *error):
        self._hooks.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self._inside and func.namespace in ("c10d", "deepspeed"):  # DeepSpeed wraps its all-to-all
            self.collectives += 1
            self.received += _received(func._opname, args)
        return func(*args, **kwargs or {})


def _received(name, args):
    """The first argument of a c10d operator is what it receives into, this rank's own part included."""
    if name == "send":
        return 0
    size, own = (
        sum(tensor.nbytes for tensor in tree_leaves(args[0])),
        0 if name == "recv_" else 1 / dist.get_world_size(),
    )
    if name == "alltoall_base_" and (splits := args[3]):
        own = splits[dist.get_rank()] / max(sum(splits), 1)
    return round(size * (1 - own))
