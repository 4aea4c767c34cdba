"""Sends Python values from a group's first rank to the others, from host to host."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from sp_train.comm.groups import Group

T = TypeVar("T")

_host_groups: WeakKeyDictionary[Any, dist.ProcessGroup] = WeakKeyDictionary()


class HostBroadcast:
    """It goes over gloo, so pixels stay off the devices. Every rank of the world must make one at the same time.

    Values are pickled. A tensor is sent with all the memory that it is a view of, and arrives on the same device.
    """

    def __init__(self, group: Group, timeout: float) -> None:
        self.group, self.handle = group, group.handle
        if group.handle is not None and dist.get_backend(group.handle) != "gloo":
            if group.handle not in _host_groups:
                limit = timedelta(seconds=timeout)
                _host_groups[group.handle], _ = dist.new_subgroups(group.size, backend="gloo", timeout=limit)
            self.handle = _host_groups[group.handle]

    def __call__(self, value: T) -> T:
        """The first rank's value."""
        if self.group.size == 1:
            return value
        message = [value]
        dist.broadcast_object_list(message, group=self.handle, group_src=0)
        return value if self.group.rank == 0 else message[0]

    def scatter(self, values: Iterable[T]) -> T:
        """Rank `r` gets the first rank's `r`th value. They go one by one, so a generator need only ever make one."""
        if self.group.rank > 0:
            message: list[Any] = [None]
            dist.recv_object_list(message, group=self.handle, group_src=0)
            return message[0]
        remaining = iter(values)
        own = next(remaining)
        for rank in range(1, self.group.size):
            dist.send_object_list([next(remaining)], group=self.handle, group_dst=rank)
        return own
