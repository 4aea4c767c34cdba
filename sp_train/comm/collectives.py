"""Blocking collectives. Each differentiable one has its true adjoint as its backward."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sp_train.comm.device import wire_device
from sp_train.comm.groups import Group
from sp_train.comm.transfers import start_all_gather, start_all_to_all, start_reduce_scatter

SMALL_BYTES = 2**20  # of padding. To save less is not worth an all-to-all, which connects every pair of ranks.


def all_to_all(rows: Tensor, send: Sequence[int], receive: Sequence[int], group: Group) -> Tensor:
    """Sends `send[r]` rows to rank `r`, in order, and returns the `receive[r]` rows from each, end to end."""
    return rows if group.size == 1 else _AllToAll.apply(rows, send, receive, group)


def all_gather(rows: Tensor, counts: Sequence[int], group: Group) -> Tensor:
    """Every rank's `counts[r]` rows, end to end. Backward is a reduce-scatter."""
    if group.size == 1:
        return rows
    most, total = max(counts), sum(counts)
    if most * group.size == total:
        return _AllGather.apply(rows, group)
    padding = most * group.size - total
    if padding > total and padding * prod(rows.shape[1:]) * rows.element_size() > SMALL_BYTES:
        return all_to_all(rows.expand(group.size, *rows.shape).flatten(0, 1), [len(rows)] * group.size, counts, group)
    padded = _AllGather.apply(torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])]), group)
    # One split, since the backward of each slice would make zeros of the whole size.
    return torch.cat(padded.split([size for count in counts for size in (count, most - count)])[::2])


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """The sum over the group."""
    return tensor if group.size == 1 else _AllReduce.apply(tensor, group)


def gather_integers(values: Sequence[int], group: Group) -> list[list[int]]:
    """Every rank's values, equally many from each. It may wait for the device, so keep it out of the layers."""
    if group.size == 1:
        return [list(values)]
    mine = torch.tensor([values], dtype=torch.int64, device=wire_device(group.handle))
    return start_all_gather(mine, group).wait().tolist()


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: Sequence[int], receive: Sequence[int], group: Group) -> Tensor:
        ctx.way_back = receive, send, group
        return start_all_to_all(rows, send, receive, group).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return start_all_gather(rows, group).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _ReduceScatter.apply(grad, ctx.group), None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return start_reduce_scatter(rows, group).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllGather.apply(grad, ctx.group), None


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
