"""The back end "hccl", over gloo. It serves the device alone, so PyTorch itself refuses a host tensor, as with NCCL."""

import warnings
from functools import cache, partial

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from .operators import check_devices, host_twin, is_on_device, libraries


@cache
def host_group(group):
    """One that shares this group's connections, and takes the host's views of the device's tensors."""
    twin = dist.ProcessGroup(group.get_group_store(), group.rank(), group.size())
    gloo = group._get_backend(torch.device("npu"))
    twin._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return twin


def collective(operator, *args, **kwargs):
    leaves = tree_leaves(args)
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    check_devices(operator._opname, next(filter(is_on_device, tensors)).device, args, leaves)
    if not all(x.is_contiguous() for x in tensors):
        raise RuntimeError(f"{operator._opname}: tensors must be contiguous")
    host_args = tree_map(host_twin, list(args))
    if operator._opname in ("_allgather_base_", "_reduce_scatter_base_"):  # unlike gloo, it ignores the shapes
        host_args[:2] = (x.view(-1) for x in host_args[:2])
    place = [argument.name for argument in operator._schema.arguments].index("process_group")
    host_args[place] = host_group(dist.ProcessGroup.unbox(args[place])).boxed()
    originals = {id(twin): x for x, twin in zip(leaves, tree_leaves(host_args), strict=True) if is_on_device(x)}
    return tree_map(lambda y: originals.get(id(y), y), operator(*host_args, **kwargs))


def register():
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
    libraries.append(library := torch.library.Library("c10d", "IMPL"))
    names = [name.removeprefix("c10d::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    with warnings.catch_warnings(action="ignore"):  # that PyTorch's own kernels are replaced
        for name in names:
            if torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", "PrivateUse1"):
                library.impl(name, partial(collective, getattr(torch.ops.c10d, name).default), "PrivateUse1")
