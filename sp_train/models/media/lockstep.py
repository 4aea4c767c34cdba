"""Keeps the groups of a job in step, when some have images or video and others have none."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from sp_train.comm.device import current_device
from sp_train.comm.groups import Group
from sp_train.integrations.zero import is_partitioned


def needed_anywhere(needed: Sequence[bool], backbone: Any, group: Group) -> list[bool]:
    """Which calls of the tower this group must make, given those that its own batch needs.

    An engine gathers weights and reduces gradients over all ranks, in the order in which it meets them, so a call
    that any rank makes, all must. Making every call always would spare this question, but an unused tower would
    then get gradients of zero in place of none, and with them weight decay and optimizer state.
    """
    if group.count == 1 or not any(map(_involves_all_ranks, tower_modules(backbone))):
        return list(needed)
    flags = torch.tensor(needed, dtype=torch.int32, device=current_device())
    dist.all_reduce(flags, dist.ReduceOp.MAX)
    return flags.bool().tolist()


def tower_modules(backbone: Any) -> Iterator[nn.Module]:
    """The backbone and all its parts but the language model."""
    decoder = backbone.get_decoder()
    yield backbone
    for child in backbone.children():
        if child is not decoder:
            yield from child.modules()


def _involves_all_ranks(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule | FullyShardedDataParallel) or any(
        is_partitioned(parameter) or (parameter.requires_grad and torch.is_grad_enabled())
        for parameter in module.parameters(recurse=False)
    )
