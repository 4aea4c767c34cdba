"""The private names of PyTorch that sp_train relies on."""

from collections.abc import Callable, Iterator

import torch
from torch import nn


def profiler_is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def backward_keeps_graph() -> bool:
    """Whether the backward that is running was called with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def module_hooks(module: nn.Module) -> Iterator[Callable[..., object]]:
    """The module's forward and backward hooks."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks):
        yield from hooks.values()
