"""The `kernels` package, through which transformers swaps a layer's forward, or a function in it, for a faster one."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn


def exempt_from_hub_kernels(module: nn.Module) -> None:
    """Gives the module its own forward back for good. The functions that it calls still come from the hub.

    Each `train()` and `eval()` sets the forward of a layer that has a hub kernel anew, unless its class declines. So
    this one module gets a subclass that does, and the library's own class is left alone.
    """
    if hasattr(type(module), "kernel_layer_name"):
        kind: type = type(module)
        module.__class__ = _without_hub_kernel(kind)
        if vars(module).pop("_kernel_repo", None):
            del module.forward


def kernel_function(module: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """The module's own copy of a `function` that it calls, which may have become a kernel from the hub."""
    return getattr(module, "_kernel_funcs", {}).get(getattr(function, "kernel_layer_name", None), function)


@cache
def _without_hub_kernel(kind: type) -> type:
    return type(
        kind.__name__, (kind,), {"__module__": kind.__module__, "kernel_condition": staticmethod(lambda _: False)}
    )
