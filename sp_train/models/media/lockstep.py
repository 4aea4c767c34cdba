"""Keeps the groups of a job in step, when some have more images, video or audio than others."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from sp_train.comm.device import wire_device
from sp_train.comm.groups import Group
from sp_train.compat.zero import is_partitioned


def most_anywhere(calls: Sequence[int], backbone: Any, group: Group) -> list[int]:
    """How many calls of the tower this group must make, given those that its own batch needs.

    An engine gathers weights and reduces gradients over all ranks, in the order in which it meets them, so a call
    that any rank makes, all must. Making every call always would spare this question, but an unused tower would
    then get gradients of zero in place of none, and with them weight decay and optimizer state.
    """
    if group.count == 1 or not any(map(_involves_all_ranks, tower_modules(backbone))):
        return list(calls)
    most = torch.tensor(calls, dtype=torch.int32, device=wire_device(dist.group.WORLD))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return most.tolist()


def tower_parts(backbone: Any, audio: bool | None = None) -> list[nn.Module]:
    """The backbone's children but the language model: all, those for `audio`, or those for the rest."""
    decoder = backbone.get_decoder()
    named = [(name, child) for name, child in backbone.named_children() if child is not decoder]
    return [child for name, child in named if audio in (None, "audio" in name)]


def tower_modules(backbone: Any) -> Iterator[nn.Module]:
    """The backbone, and all that is in its `tower_parts`."""
    yield backbone
    for part in tower_parts(backbone):
        yield from part.modules()


def _involves_all_ranks(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule | FullyShardedDataParallel) or any(
        is_partitioned(parameter) or (parameter.requires_grad and torch.is_grad_enabled())
        for parameter in module.parameters(recurse=False)
    )
