"""The `kernels` package, through which transformers swaps a layer's forward, or a function in it, for a faster one."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn


def exempt_from_hub_kernels(module: nn.Module) -> None:
    """Each `train()` and `eval()` sets the forward of a layer that has a hub kernel anew, unless its class objects.

    So this one module gets a subclass that does. The library's own class is left alone.
    """
    if hasattr(type(module), "kernel_layer_name"):
        kind: type = type(module)
        module.__class__ = _objecting(kind)


def kernel_function(module: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """The module's own copy of a `function` that it calls, which may have become a kernel from the hub."""
    return getattr(module, "_kernel_funcs", {}).get(getattr(function, "kernel_layer_name", None), function)


@cache
def _objecting(kind: type) -> type:
    return type(
        kind.__name__, (kind,), {"__module__": kind.__module__, "kernel_condition": staticmethod(lambda _: False)}
    )
