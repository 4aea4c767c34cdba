"""Runs every operator on the host's kernel, under an accelerator's rules."""

import sys
import threading
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from tests.support import npu_schemas

from . import npu
from .attention import LongOperators

aten, on_host = torch.ops.aten, torch.ops.simulated.on_host.default
waits = []  # (why, where), for each time that the host has waited for the device
attention = LongOperators()  # its `calls` names each of Ascend's operators that has run
threads = set()  # that have launched work
COPIES = {"_copy_from", "_copy_from_and_resize"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # these take indices from the host
# Their result, or its shape, depends on values.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "repeat_interleave"}
WAITING |= {"_unique", "_unique2", "unique_consecutive", "unique_dim"}
AUTOCAST = ("linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention")
libraries = []  # their registrations last as long as they do


def is_on_device(value):
    return isinstance(value, Tensor) and value.device.type == "npu"


def log_wait(why):
    """By the nearest line of the code under test."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torch_npu"):
        frame = frame.f_back
    waits.append((why, f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"))


def to_device(x, device):
    result = aten.empty_like(x, device=device)
    on_host(result).copy_(x)
    return result


def host_twin(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return on_host(value) if is_on_device(value) else value


def launch(operator, *args, **kwargs):
    threads.add(threading.get_ident())
    name, schema = operator._opname, operator._schema
    if name in COPIES:
        return copy(*args)
    leaves = tree_leaves((args, kwargs))
    device = next((x.device for x in leaves if is_on_device(x)), kwargs.get("device"))
    check_devices(name, device, args, leaves)
    if name in WAITING and kwargs.get("output_size") is None:
        log_wait(name)

    # The dispatcher hands over a wrapped number as a Python number.
    args = [
        aten.scalar_tensor(x, dtype={float: torch.float64, int: torch.int64, bool: torch.bool}[type(x)])
        if type(x) in (int, float, bool) and str(argument.type) == "Tensor"
        else x
        for x, argument in zip(args, schema.arguments, strict=False)
    ]
    host_args, host_kwargs = tree_map(host_twin, (args, kwargs))
    for argument in schema.arguments:
        if argument.is_out and is_on_device(out := kwargs[argument.name]) and not out.numel():
            host_kwargs[argument.name] = aten.empty([0], dtype=out.dtype)  # the operator will resize it
    random = torch.Tag.nondeterministic_seeded in operator.tags
    with drawing_from(host_kwargs.pop("generator", None)) if random else nullcontext():
        result = operator(*host_args, **host_kwargs)

    originals = {id(twin): x for x, twin in zip(args, host_args, strict=True)}
    originals |= {id(twin): kwargs[key] for key, twin in host_kwargs.items()}

    def back(y):
        if not isinstance(y, Tensor):
            return y
        if (x := originals.get(id(y))) is None:
            return to_device(y, device)
        if y.data_ptr() != x.data_ptr() or y.shape != x.shape:
            on_host(x.resize_(y.shape)).copy_(y)
        return x

    return tree_map(back, result)


def copy(source, target, non_blocking=False):
    if is_on_device(source) != is_on_device(target) and not non_blocking and source.numel():
        log_wait("download" if is_on_device(source) else "blocking upload")
    host_twin(target).copy_(host_twin(source))
    return target


def check_devices(name, device, args, leaves):
    """As on CUDA, only scalars and indices may come from the host."""
    indices = [x for x in args[1] if x is not None] if name in INDEXING else []
    if indices and not is_on_device(args[0]):
        raise RuntimeError(f"{name}: a host tensor is indexed by a tensor on {device}")
    if any(not is_on_device(x) or x.dtype == torch.bool for x in indices):
        log_wait(name)
    for x in leaves:
        if isinstance(x, torch.Generator) and x.device.type != "npu":
            raise RuntimeError(f"{name}: expected a generator on {device}, but found one on {x.device}")
        elsewhere = isinstance(x, Tensor) and x.device != device and (is_on_device(x) or x.ndim)
        if elsewhere and not any(x is index for index in indices):
            raise RuntimeError(f"{name}: expected all tensors on one device, but found {device} and {x.device}")


@contextmanager
def drawing_from(generator):
    """The host's kernels draw from the host's generator, so it is lent the device's state."""
    generator, host = generator or npu.generator(), torch.default_generator
    own = host.get_state()
    host.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(host.get_state())
        host.set_state(own)


def autocast(operator, *args, **kwargs):
    def lower(x):
        casts = is_on_device(x) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(torch.get_autocast_dtype("npu")) if casts else x

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return operator(*tree_map(lower, args), **tree_map(lower, kwargs))


def convolution_backward(grad, x, weight, *rest):
    return launch(aten.convolution_backward.default, grad, x, weight, [grad.shape[1]], *rest)


def histc(x, *args, **kwargs):
    """An accelerator's also takes integers."""
    return to_device(torch.histc(on_host(x).float(), *args, **kwargs).to(x.dtype), x.device)


def register():
    every, standard = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    libraries.extend([every, standard])
    every.fallback(launch, "PrivateUse1")
    standard.impl("convolution_overrideable", partial(launch, aten.convolution.default), "PrivateUse1")
    standard.impl("convolution_backward_overrideable", convolution_backward, "PrivateUse1")
    standard.impl("_grouped_mm", partial(launch, aten._grouped_mm.default), "PrivateUse1")
    standard.impl("histc", histc, "PrivateUse1")
    standard.impl("record_stream", lambda x, stream: None, "PrivateUse1")
    with warnings.catch_warnings(action="ignore"):
        every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in AUTOCAST:
        standard.impl(name, partial(autocast, getattr(aten, name).default), "AutocastPrivateUse1")
    npu_schemas.register()
    npu_schemas.running.append(attention)
