"""Sends a Python value from a group's first rank to the others, from host to host."""

import io
import pickle
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from sp_train.comm.groups import Group

T = TypeVar("T")

_host_groups: WeakKeyDictionary[Any, dist.ProcessGroup] = WeakKeyDictionary()


class HostBroadcast:
    """It goes over gloo, so pixels stay off the devices. Every rank of the world must make one at the same time."""

    def __init__(self, group: Group, timeout: float) -> None:
        self.group, self._handle = group, group.handle
        if group.size > 1 and dist.get_backend(group.handle) != "gloo":
            if group.handle not in _host_groups:
                limit = timedelta(seconds=timeout)
                _host_groups[group.handle], _ = dist.new_subgroups(group.size, backend="gloo", timeout=limit)
            self._handle = _host_groups[group.handle]

    def __call__(self, value: T) -> T:
        """The first rank's value. Its tensors travel as they are, beside the pickle and not inside it."""
        if self.group.size == 1:
            return value
        tensors: list[Tensor] = []
        if self.group.rank == 0:
            self._send_outline(value, tensors)
        else:
            value = self._receive_outline(tensors)
        for tensor in tensors:
            if tensor.numel():
                dist.broadcast(tensor.view(-1).view(torch.uint8), group=self._handle, group_src=0)
        return value

    def _send_outline(self, value: Any, tensors: list[Tensor]) -> None:
        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> Any:
                if not isinstance(part, Tensor):
                    return None
                tensors.append(part.detach().cpu().contiguous())
                return tuple(part.shape), str(part.dtype).removeprefix("torch.")

        outline = io.BytesIO()
        Pickler(outline).dump(value)
        dist.broadcast_object_list([outline.getvalue()], group=self._handle, group_src=0)

    def _receive_outline(self, tensors: list[Tensor]) -> Any:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, description: Any) -> Tensor:
                shape, dtype = description
                tensors.append(torch.empty(shape, dtype=getattr(torch, dtype), device="cpu"))
                return tensors[-1]

        outline = [b""]
        dist.broadcast_object_list(outline, group=self._handle, group_src=0)
        return Unpickler(io.BytesIO(outline[0])).load()
