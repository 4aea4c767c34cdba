"""What ZeRO has done to a module's weights. It reads DeepSpeed's marks, and does not import it."""

import sys
from typing import Any

import torch
from torch import Tensor, nn


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def is_trained_by_zero(parameter: Tensor) -> bool:
    """Under stage 1 or 2."""
    return hasattr(parameter, "_hp_mapping")


def whole_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def is_zero3_leaf(module: nn.Module) -> bool:
    """Whether ranks may call this module's children unequally often: ZeRO-3 gathers it all at once, or not at all."""
    if not any(is_partitioned(parameter) for child in module.children() for parameter in child.parameters()):
        return True
    return sys.modules["deepspeed.utils"].z3_leaf_module(module)


def require_input_grad(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """The arguments, with the hidden states first and in need of a gradient, if ZeRO-3 trains this module.

    Where it gathers a module's weights all at once, it reduces their gradients when that of the positional inputs
    is done. With no such gradient it would do so at the start of the module's backward.
    """
    watched = getattr(args[0], "requires_grad", True) if args else "hidden_states" not in kwargs
    if watched or not torch.is_grad_enabled():
        return args, kwargs
    if not any(is_partitioned(parameter) and parameter.requires_grad for parameter in module.parameters()):
        return args, kwargs
    kwargs = dict(kwargs)
    states, *rest = args or [kwargs.pop("hidden_states")]
    return (states if states.requires_grad else states.detach().requires_grad_(), *rest), kwargs
