"""What a tensor subclass needs to know of PyTorch's insides: how to bypass itself, and who is calling it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils import _pytree

_MODULE_CALL = nn.Module._call_impl.__code__
_CUSTOM_BACKWARDS = {method.__code__ for name, method in vars(BackwardCFunction).items() if name.startswith("apply")}

without_subclasses = torch._C.DisableTorchFunctionSubclass


def map_instances(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Replaces each instance of `kind` in nested tuples, lists, dicts and model outputs."""
    return _pytree.tree_map_only(kind, function, tree)


def running_modules() -> Iterator[nn.Module]:
    """The modules whose calls are running on this thread, from the innermost outwards."""
    return (frame.f_locals["self"] for frame in _frames() if frame.f_code is _MODULE_CALL)


def custom_forward() -> str | None:
    """The name of the `autograd.Function` whose forward is calling. What a checkpoint runs is not its own code."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():  # it is off in such a forward
        return None
    caller = _innermost(lambda code: code is _MODULE_CALL or code.co_name == "forward")
    if caller is None or caller.co_varnames[:1] == ("self",) or "Checkpoint" in caller.co_qualname:
        return None
    return caller.co_qualname.removesuffix(".forward").rpartition(".")[2]


def in_custom_backward() -> bool:
    """Whether the hand-written backward of an `autograd.Function` is calling, and not a recomputation inside it."""
    if torch.is_grad_enabled() or torch._C._current_autograd_node() is None:
        return False
    caller = _innermost(lambda code: code in _CUSTOM_BACKWARDS or code is _MODULE_CALL or code.co_name == "forward")
    return caller in _CUSTOM_BACKWARDS


@contextmanager
def counting_writes() -> Iterator[None]:
    """A tensor that is made inside suits `write_detector`. One that is made in inference mode does not."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        yield


def write_detector(tensor: Tensor) -> Callable[[], bool]:
    """A function that says whether `tensor` or a view of it has been changed in place since. It holds no memory."""
    with counting_writes():
        probe = tensor.detach()  # which shares the count of changes
        probe.data = tensor.new_empty(0)
    version = probe._version
    return lambda: probe._version != version


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _innermost(matches: Callable[[CodeType], bool]) -> CodeType | None:
    return next((frame.f_code for frame in _frames() if matches(frame.f_code)), None)
