"""Blocking collectives. Each differentiable one has its true adjoint as its backward."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sp_train.comm.device import current_device
from sp_train.comm.groups import Group
from sp_train.comm.transfers import start_all_to_all


def all_to_all(rows: Tensor, send: Sequence[int], receive: Sequence[int], group: Group) -> Tensor:
    """Sends `send[r]` rows to rank `r`, in order, and returns the `receive[r]` rows from each, end to end."""
    return rows if group.size == 1 else _AllToAll.apply(rows, send, receive, group)


def all_gather(rows: Tensor, counts: Sequence[int], group: Group) -> Tensor:
    """Every rank's `counts[r]` rows, end to end. Backward is a reduce-scatter."""
    if group.size == 1:
        return rows
    return all_to_all(rows.expand(group.size, *rows.shape).flatten(0, 1), [len(rows)] * group.size, counts, group)


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """The sum over the group."""
    return tensor if group.size == 1 else _AllReduce.apply(tensor, group)


def gather_integers(values: Sequence[int], group: Group) -> list[list[int]]:
    """Every rank's values, equally many from each. It waits for the device, so keep it out of the layers."""
    # Sent as pairs of int32, which every back end moves.
    mine = torch.tensor([values], dtype=torch.int64, device=current_device() if group.size > 1 else "cpu")
    return all_gather(mine.view(torch.int32), [1] * group.size, group).cpu().view(torch.int64).tolist()


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: Sequence[int], receive: Sequence[int], group: Group) -> Tensor:
        ctx.way_back = receive, send, group
        return start_all_to_all(rows, send, receive, group).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group.handle)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllReduce.apply(grad, ctx.group), None
