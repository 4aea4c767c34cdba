"""Hands a model's per-token work to the compiler: its own norms, rotary function and gated activations.

Projections stay out of it. So LoRA, quantised weights, ZeRO's hooks and tiles meet the modules that they always meet,
gradients arrive in the same order with and without fusion, and all layers share a few small kernels.
"""

import ast
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeGuard

from torch import Tensor, nn

from sp_train.compat.hub_kernels import kernel_function
from sp_train.compat.patching import intercept, shadowed
from sp_train.compat.torch import module_hooks
from sp_train.kernels.fused import fused, may_compile

Forward = Callable[..., Any]
ROTARY_FUNCTION = re.compile(r"apply_\w*(rotary|rope)\w*")
EXPERTS_GATE = "_apply_gate"  # transformers' experts compute their gated activation in this method
HAVE_KERNELS = ("torch", "liger_kernel", "fla", "flash_attn", "apex", "transformer_engine")  # packages


def hook_fusion(model: nn.Module) -> None:
    """For the decoder and the towers alike. Call it before any other hook, so that these are the innermost."""
    for module in model.modules():
        if "norm" in type(module).__name__.lower() and not any(module.children()):
            if not _has_kernel(type(module).forward):
                intercept(module, _fused_norm)
        elif _rotary_functions(type(module).forward):
            intercept(module, _with_fused_rotary)
        elif hasattr(module, EXPERTS_GATE):
            intercept(module, _with_fused_gates, EXPERTS_GATE)
        elif _gates(type(module).forward) & {name for name, _ in module.named_children()}:
            intercept(module, _with_fused_gates)


def _fused_norm(norm: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if may_compile() and inspect.ismethod(forward) and not _has_kernel(forward):
        return fused(forward.__func__)(forward.__self__, *args, **kwargs)
    return forward(*args, **kwargs)


def _with_fused_rotary(attention: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not may_compile():
        return forward(*args, **kwargs)
    own = inspect.unwrap(type(attention).forward)
    file = sys.modules[own.__module__]
    with ExitStack() as stack:
        for name in _rotary_functions(own):
            if function := _python_function(attention, vars(file).get(name)):
                stack.enter_context(shadowed(file, name, fused(function)))
        return forward(*args, **kwargs)


def _with_fused_gates(mlp: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not (may_compile() and inspect.ismethod(forward)):
        return forward(*args, **kwargs)
    with ExitStack() as stack:
        for name in _gates(forward.__func__):
            if _is_activation(activation := getattr(mlp, name, None)):
                stack.enter_context(shadowed(mlp, name, functools.partial(_Gate, activation)))
        return forward(*args, **kwargs)


@dataclass
class _Gate:
    """An activation that waits for the product that it is part of."""

    activation: nn.Module
    gate: Tensor

    def __mul__(self, up: Tensor) -> Tensor:
        return fused(_gated)(self.activation, self.gate, up)

    __rmul__ = __mul__


def _gated(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def _is_activation(module: object) -> TypeGuard[nn.Module]:
    """One that has no weights, and that nobody watches."""
    if not isinstance(module, nn.Module) or getattr(module, "inplace", False):
        return False
    return not [*module.children(), *module.parameters(), *module_hooks(module)]


def _python_function(module: nn.Module, function: Any) -> Forward | None:
    """The function that this module's call would run, unless that is a kernel already."""
    if isinstance(function, nn.Module) and "forward" not in vars(kernel_function(module, function)):
        function = _hub_default(type(function).forward)
    return function if inspect.isfunction(function) and not _has_kernel(function) else None


@functools.cache
def _hub_default(forward: Forward) -> Forward | None:
    """The `kernels` package makes a module of each function that it may replace, and keeps that in a closure."""
    return inspect.getclosurevars(forward).nonlocals.get("func")


def _has_kernel(function: Forward) -> bool:
    return function.__module__.partition(".")[0] in HAVE_KERNELS


@functools.cache
def _rotary_functions(forward: Forward) -> list[str]:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return [name for name in getattr(code, "co_names", ()) if ROTARY_FUNCTION.fullmatch(name)]


@functools.cache
def _gates(forward: Forward) -> set[str]:
    """The attributes that this function uses only as a factor: `self.name(x) * y`, or `y * self.name(x)`."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(forward)))))
    except (OSError, TypeError, SyntaxError):  # it was typed at a prompt, or is no Python function
        return set()
    factors = [
        factor.func
        for node in nodes
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
        for factor in (node.left, node.right)
        if isinstance(factor, ast.Call) and len(factor.args) == 1 and not factor.keywords
    ]
    uses = [node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"]
    return {use.attr for use in uses if use in factors} - {use.attr for use in uses if use not in factors}
