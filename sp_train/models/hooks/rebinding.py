"""Runs a module's own forward with some of the functions that it calls replaced. So no model code is copied."""

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from sp_train.compat.hub_kernels import exempt_from_hub_kernels
from sp_train.errors import UnsupportedModelError
from sp_train.models.context import ForwardContext, context_among


def own_forward(module: nn.Module) -> FunctionType:
    """The class's forward, without its decorators."""
    return inspect.unwrap(type(module).forward)


def names_used(module: nn.Module) -> frozenset[str]:
    """The global names and the attributes in the module's forward."""
    return frozenset(getattr(getattr(own_forward(module), "__code__", None), "co_names", ()))


def functions_called(module: nn.Module) -> frozenset[str]:
    """Those of `names_used` that are functions of the model's own file, or imported into it."""
    namespace = own_forward(module).__globals__
    return frozenset(name for name in names_used(module) if callable(namespace.get(name)))


def rebound(module: nn.Module, replacements: Mapping[str, object]) -> Callable[..., Any]:
    """The same code in a namespace of its own, so that its Python module, and every other model, is untouched."""
    own = own_forward(module)
    forward = FunctionType(own.__code__, {**own.__globals__, **replacements}, None, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return MethodType(forward, module)


def replace_forward(module: nn.Module, run: Callable[..., Any]) -> None:
    """Makes `run(module, context, ...)` the module's forward. The context travels among its arguments, as a mask."""

    @torch.compiler.disable
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return run(module, _context_of(module, (*args, *kwargs.values())), *args, **kwargs)

    module.forward = MethodType(forward, module)
    exempt_from_hub_kernels(module)


def _context_of(module: nn.Module, arguments: tuple[object, ...]) -> ForwardContext:
    if (context := context_among(arguments)) is None:
        raise UnsupportedModelError(
            f"{type(module).__name__} is not handed its layer's attention_mask, so it can neither be called alone nor "
            "be recomputed. Call the whole model, without gradient checkpointing."
        )
    return context
