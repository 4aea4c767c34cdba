"""Runs a module's own forward with some of the functions that it calls redirected. So no model code is copied."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from sp_train.compat.hub_kernels import exempt_from_hub_kernels
from sp_train.compat.patching import intercept
from sp_train.errors import UnsupportedModelError
from sp_train.models.context import Decoding, context_among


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


def shard_forward(module: nn.Module, run: Callable[..., Any], in_decoding: bool = False) -> None:
    """Makes the module call `run(module, its forward so far, context, ...)`. In decoding, only if `in_decoding`."""
    exempt_from_hub_kernels(module)
    intercept(module, partial(_with_context, run, in_decoding))


@torch.compiler.disable
def _with_context(
    run: Callable[..., Any],
    in_decoding: bool,
    module: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    context = context_among((*args, *kwargs.values()))
    if context is None:
        raise UnsupportedModelError(
            f"{type(module).__name__} is not handed its layer's attention_mask, so it can neither be called alone nor "
            "be recomputed. Call the whole model, without gradient checkpointing."
        )
    if isinstance(context.mode, Decoding) and not in_decoding:
        return forward(*args, **kwargs)
    return run(module, forward, context, *args, **kwargs)


@contextmanager
def redirected(module: nn.Module, functions: Mapping[str, Callable[..., Any]], optional: str = "") -> Iterator[None]:
    """Inside, and in this thread only, `name(...)` in the module's file calls `functions[name](the model's, ...)`.

    So whatever wraps the class's forward still runs: its decorators, and a user's patch. A forward that has been
    replaced by one that goes round our functions would see one rank's tokens only. So all but the `optional` one must
    have been called by the end.
    """
    namespace, called = own_forward(module).__globals__, {optional}

    def noting(name: str, /, *args: Any, **kwargs: Any) -> Any:
        called.add(name)
        return functions[name](*args, **kwargs)

    with ExitStack() as stack:
        ours = {stack.enter_context(_switched(namespace, name)): partial(noting, name) for name in functions}
        stack.callback(_redirects.reset, _redirects.set({**(_redirects.get() or {}), **ours}))
        yield
    if missed := sorted(functions.keys() - called):
        raise UnsupportedModelError(
            f"The forward of {type(module).__name__} has been replaced by one that does not call its file's "
            f"{missed[0]}, so it cannot be sharded. Let the patch call the forward that it replaces, or load the model "
            "with another attention name."
        )


@dataclass(eq=False)
class _Switch:
    """Stands in a file's namespace while any thread redirects that function. Other threads get the model's own."""

    own: Callable[..., Any]
    users: int = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ours = (_redirects.get() or {}).get(self)
        return ours(self.own, *args, **kwargs) if ours else self.own(*args, **kwargs)


_redirects: ContextVar[dict[_Switch, Callable[..., Any]] | None] = ContextVar("sp_train_redirects", default=None)
_switching = threading.Lock()


@contextmanager
def _switched(namespace: dict[str, Any], name: str) -> Iterator[_Switch]:
    with _switching:
        found = namespace[name]
        namespace[name] = switch = found if isinstance(found, _Switch) else _Switch(found)
        switch.users += 1
    try:
        yield switch
    finally:
        with _switching:
            switch.users -= 1
            if not switch.users:
                namespace[name] = switch.own
