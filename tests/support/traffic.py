"""Counts collectives and their bytes, by wrapping torch.distributed."""

import inspect
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
import torch.distributed as dist

# Each collective, with its arguments that are sent and received.
COLLECTIVES = {
    "all_to_all_single": ("input", "output"),
    "all_to_all": ("input_tensor_list", "output_tensor_list"),
    "all_gather": ("tensor", "tensor_list"),
    "all_gather_into_tensor": ("input_tensor", "output_tensor"),
    "all_gather_single": ("input_tensor", "output_tensor"),
    "reduce_scatter_single": ("input", "output"),
    "reduce_scatter": ("input_list", "output"),
    "reduce_scatter_tensor": ("input", "output"),
    "all_reduce": ("tensor", "tensor"),
    "broadcast": ("tensor", "tensor"),
    "reduce": ("tensor", "tensor"),
    "send": ("tensor", None),
    "recv": (None, "tensor"),
    "batch_isend_irecv": ("p2p_op_list", "p2p_op_list"),
    "all_gather_object": (None, None),
    "broadcast_object_list": (None, None),
    "barrier": (None, None),
}


@dataclass(frozen=True)
class Collective:
    name: str
    dtype: torch.dtype | None
    sent: int  # bytes of this rank's buffers
    received: int

    @property
    def is_metadata(self):
        return self.dtype is None or not self.dtype.is_floating_point


@dataclass
class Traffic:
    calls: list[Collective] = field(default_factory=list)

    def __len__(self):
        return len(self.calls)

    @property
    def metadata(self):
        """The collectives that carry no floating-point data: lengths, masks, barriers."""
        return [call for call in self.calls if call.is_metadata]

    @property
    def data(self):
        return [call for call in self.calls if not call.is_metadata]

    @property
    def sent(self):
        return sum(call.sent for call in self.data)

    @property
    def received(self):
        return sum(call.received for call in self.data)


@contextmanager
def count_traffic():
    """`with count_traffic() as traffic:` records each `torch.distributed.NAME(...)` that this rank calls inside."""
    traffic = Traffic()

    def counted(name, original):
        signature = inspect.signature(original)

        def collective(*args, **kwargs):
            arguments = signature.bind(*args, **kwargs).arguments
            sent, received = (_tensors(arguments.get(key)) for key in COLLECTIVES[name])
            if name == "batch_isend_irecv":
                sent, received = ([op.tensor for op in sent if op.op is way] for way in (dist.isend, dist.irecv))
            dtype = next((x.dtype for x in sent + received), None)
            # A ring step with nothing to send sends one number in place of its rows.
            sizes = [sum(x.nbytes for x in side if x.ndim > 1 or "isend" not in name) for side in (sent, received)]
            if name.startswith("all_gather"):
                sizes[1] -= sizes[0]  # its own part
            traffic.calls.append(Collective(name, dtype, *sizes))
            return original(*args, **kwargs)

        return collective

    with ExitStack() as stack:
        for name in COLLECTIVES.keys() & vars(dist).keys():
            stack.enter_context(patch.object(dist, name, counted(name, getattr(dist, name))))
        yield traffic


def _tensors(value):
    return [] if value is None else [value] if isinstance(value, torch.Tensor) else list(value)
