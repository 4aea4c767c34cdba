"""Transfers in flight: all-to-all, all-gather, reduce-scatter, and send and receive. Rows are the first dimension."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sp_train.comm.groups import Group
from sp_train.profiling import stage

T = TypeVar("T")
U = TypeVar("U")

# PyTorch 2.14 renamed these two.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


class Pending(Generic[T]):
    """A value that may still be on the wire. On an accelerator, `wait` holds up the stream and not the host."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish = finish

    @staticmethod
    def ready(value: U) -> "Pending[U]":
        return Pending(lambda: value)

    def then(self, function: Callable[[T], U]) -> "Pending[U]":
        """`function` of this value, applied when that is waited for."""
        return Pending(lambda: function(self._take()))

    def wait(self) -> T:
        """Call it once. It lets go of the transfer's buffers."""
        with stage("exchange"):
            return self._take()

    def _take(self) -> T:
        finish = self._finish
        del self._finish
        return finish()


def start_all_to_all(
    rows: Tensor, send: Sequence[int], receive: Sequence[int], group: Group, peers: Sequence[int] | None = None
) -> Pending[Tensor]:
    """Sends `send[i]` of `rows` to `peers[i]` (by default the whole group), and receives `receive[i]` from it.

    Every rank of the group takes part, each with its own `peers`, in rising order.
    """
    if group.size == 1:
        return Pending.ready(rows)
    send_counts, receive_counts = [0] * group.size, [0] * group.size
    for peer, sent, received in zip(range(group.size) if peers is None else peers, send, receive, strict=True):
        send_counts[peer], receive_counts[peer] = sent, received
    result = rows.new_empty(sum(receive), *rows.shape[1:])
    work = dist.all_to_all_single(result, rows.contiguous(), receive_counts, send_counts, group.handle, async_op=True)
    return _after([work], result)


def start_all_gather(rows: Tensor, group: Group) -> Pending[Tensor]:
    """Every rank's `rows`, equally many from each, end to end. Each byte enters a node once."""
    result = rows.new_empty(group.size * len(rows), *rows.shape[1:])
    if not result.numel():
        return Pending.ready(result)
    buffers = result.view(-1), rows.contiguous().view(-1)
    if not rows.is_floating_point():  # HCCL gathers neither int64 nor bool
        buffers = buffers[0].view(torch.int8), buffers[1].view(torch.int8)
    return _after([getattr(dist, _ALL_GATHER)(*buffers, group=group.handle, async_op=True)], result)


def start_reduce_scatter(rows: Tensor, group: Group) -> Pending[Tensor]:
    """The adjoint of `start_all_gather`: this rank's equal part of the sum of all ranks' `rows`."""
    result = rows.new_empty(len(rows) // group.size, *rows.shape[1:])
    if not result.numel():
        return Pending.ready(result)
    buffers = result.view(-1), rows.contiguous().view(-1)
    return _after([getattr(dist, _REDUCE_SCATTER)(*buffers, group=group.handle, async_op=True)], result)


def start_send_receive(rows: Tensor, target: int, count: int, source: int, group: Group) -> Pending[Tensor]:
    """One step of a ring, which every rank takes: sends `rows` to `target`, and receives `count` from `source`."""
    if not _has_point_to_point(group, rows.device):
        send, receive = [0] * group.size, [0] * group.size
        send[target], receive[source] = len(rows), count
        return start_all_to_all(rows, send, receive, group)
    result = rows.new_empty(count, *rows.shape[1:])
    # No rank may sit a step out, since a communicator's first call needs them all. And HCCL may refuse an empty buffer.
    outgoing, incoming = (x if x.numel() else x.new_zeros(1) for x in (rows.contiguous(), result))
    operations = [
        dist.P2POp(dist.isend, outgoing, group=group.handle, group_peer=target),
        dist.P2POp(dist.irecv, incoming, group=group.handle, group_peer=source),
    ]
    return _after(dist.batch_isend_irecv(operations), result)


def _has_point_to_point(group: Group, device: torch.device) -> bool:
    """Gloo sends and receives host tensors only, and the groups of `verify` and `plan` have collectives only."""
    if not isinstance(group.handle, dist.ProcessGroup):
        return False
    return device.type == "cpu" or dist.get_backend(group.handle) != "gloo"


def _after(works: Sequence[dist.Work | None], result: Tensor) -> Pending[Tensor]:
    def finish() -> Tensor:
        for work in works:
            assert work is not None
            work.wait()
        return result

    return Pending(finish)
