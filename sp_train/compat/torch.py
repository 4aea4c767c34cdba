"""The private names of PyTorch that sp_train relies on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def profiler_is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def backward_keeps_graph() -> bool:
    """Whether the backward that is running was called with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def module_hooks(module: nn.Module) -> Iterator[Callable[..., object]]:
    """The module's forward and backward hooks."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks):
        yield from hooks.values()


def gradient_hooks(parameter: Tensor) -> Iterator[Callable[..., object]]:
    """The hooks that are handed this tensor's gradient, before or after it is accumulated."""
    for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
        yield from (hooks or {}).values()


@contextmanager
def without_gradient_hooks(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside, `autograd.grad` runs none of these tensors' hooks. Autograd shares each dict, so it is emptied."""
    suspended = [(hooks, dict(hooks)) for parameter in parameters if (hooks := parameter._backward_hooks)]
    for hooks, _ in suspended:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in suspended:
            hooks.update(entries)
