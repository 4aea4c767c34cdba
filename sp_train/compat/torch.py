"""The private names of PyTorch that sp_train relies on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T")
CALL = "_call_impl"  # the method of a module that looks up its forward, and runs it between its hooks


def profiler_is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def backward_keeps_graph() -> bool:
    """Whether the backward that is running was called with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def module_hooks(module: nn.Module) -> Iterator[Callable[..., object]]:
    """The module's forward and backward hooks."""
    for hooks in hook_tables(module):
        yield from hooks.values()


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """By their ids: those that run before the forward, and those that run after it."""
    return module._forward_pre_hooks, module._forward_hooks


# Each is a dict of a module's. These read them without a Python call, since every forward compares them all.
children_table = attrgetter("_modules")
hook_tables = attrgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def global_forward_hooks() -> tuple[dict[int, Any], dict[int, Any]]:
    """Likewise, those that run for every module."""
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


@contextmanager
def replaced_hook(tables: Iterable[dict[int, Any]], number: int, around: Callable[..., Any]) -> Iterator[None]:
    """Inside, the hook with this id in one of these tables calls `around(the hook, ...)`."""
    table = next((table for table in tables if number in table), {})  # a hook may remove itself at any time
    if hook := table.get(number):
        table[number] = partial(around, hook)
        table[number].__wrapped__ = hook  # so it still counts as its owner's
    try:
        yield
    finally:
        if number in table:
            table[number] = hook


def tensors_in(values: Any) -> list[Tensor]:
    """In nested tuples, lists, dicts and model outputs."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], values: T) -> T:
    return tree_map_only(Tensor, function, values)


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
