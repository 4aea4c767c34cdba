"""Transfers in flight. All bulk data moves by one primitive, the uneven all-to-all, which every back end has."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import torch.distributed as dist
from torch import Tensor

from sp_train.comm.groups import Group

T = TypeVar("T")
U = TypeVar("U")


class Pending(Generic[T]):
    """A value that may still be on the wire. On an accelerator, `wait` holds up the stream and not the host."""

    def __init__(self, wait: Callable[[], T], ready: bool = False) -> None:
        self.wait, self._ready = wait, ready

    @staticmethod
    def ready(value: U) -> "Pending[U]":
        return Pending(lambda: value, ready=True)

    def then(self, function: Callable[[T], U]) -> "Pending[U]":
        """Applies `function` now if the value is here, and otherwise when it is waited for."""
        return Pending.ready(function(self.wait())) if self._ready else Pending(lambda: function(self.wait()))


class OneAhead(Iterator[T]):
    """Yields the values of lazily started transfers, and keeps the next one in flight meanwhile."""

    def __init__(self, transfers: Iterable[Pending[T]]) -> None:
        self._transfers = iter(transfers)
        self._next = next(self._transfers, None)

    def __next__(self) -> T:
        if self._next is None:
            raise StopIteration
        value, self._next = self._next.wait(), None
        self._next = next(self._transfers, None)
        return value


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

    def wait() -> Tensor:
        assert work is not None
        work.wait()
        return result

    return Pending(wait)
