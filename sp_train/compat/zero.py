"""What ZeRO-3 has done to a module's weights. It reads DeepSpeed's marks, and does not import it."""

from typing import Any

import torch
from torch import Tensor, nn

ZERO_HOOKS = "deepspeed."  # where the hooks that gather a module's weights come from


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def whole_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def gathers_once(module: nn.Module) -> bool:
    """Whether ranks may call this module's children unequally often. ZeRO-3 gathers weights at each such call."""
    if getattr(module, "_z3_leaf", False):
        return True
    return not any(is_partitioned(parameter) for child in module.children() for parameter in child.parameters())


def with_watched_input(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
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
