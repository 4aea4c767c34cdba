"""Keeps a mask of text tokens from growing into a tokens-by-tokens tensor.

HunyuanVideo 1.5 repeats its `[batch, tokens]` mask for every query, in every layer, and combines it with its own
transpose. At 100K tokens that takes 10 GB three times. Here the repeat is a view, and the product stays two factors.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from sp_train.compat.subclass import map_instances, without_subclasses

_REARRANGING = {"pad", "bool", "to", "detach", "view", "view_as", "reshape", "unsqueeze", "expand", "__getitem__"}
_PRODUCTS = {"__and__", "bitwise_and", "logical_and", "mul"}


class FactoredMask(Tensor):
    """A mask that is the logical and of its `factors`, which broadcast to its shape."""

    factors: tuple[Tensor, ...]
    pending: bool  # whether the factors stand for a new tensor that has not been made

    @staticmethod
    def of(*factors: Tensor, pending: bool = False) -> "FactoredMask":
        shape = torch.broadcast_shapes(*(factor.shape for factor in factors))
        mask = factors[0].expand(shape).as_subclass(FactoredMask)
        mask.factors, mask.pending = factors, pending
        return mask

    def dense(self) -> Tensor:
        """Makes the tensor once and keeps it, so that a change in place holds."""
        if self.pending:
            product = reduce(torch.logical_and, self.factors)
            self.factors, self.pending = (product.clone(memory_format=torch.contiguous_format),), False
        return self.factors[0]

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_method = bool(args) and isinstance(args[0], FactoredMask)
        if is_method and (result := _by_factors(name, func, args, kwargs)) is not NotImplemented:
            return result
        args, kwargs = map_instances(FactoredMask, FactoredMask.dense, (args, kwargs))
        result = func(*args, **kwargs)
        return FactoredMask.of(result) if is_method and name in _REARRANGING and type(result) is Tensor else result


def _by_factors(name: str, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """The operations that need not make the tensor."""
    mask, *rest = args
    with without_subclasses():
        if name in ("size", "dim") or (name == "__get__" and not isinstance(function(mask), Tensor)):
            return function(*args, **kwargs)
    if name == "bool" and mask.dtype == torch.bool:
        return mask
    if name == "transpose":
        turned = (function(factor.expand(mask.shape), *rest, **kwargs) for factor in mask.factors)
        return FactoredMask.of(*turned, pending=mask.pending)
    if name in _PRODUCTS and len(args) == 2 and all(type(x) is FactoredMask and x.dtype == torch.bool for x in args):
        return FactoredMask.of(*mask.factors, *rest[0].factors, pending=True)
    if name == "repeat":
        shape = function(torch.empty(mask.shape, device="meta"), *rest, **kwargs).shape
        if len(shape) == mask.ndim and all(old in (1, new) for old, new in zip(mask.shape, shape, strict=True)):
            return FactoredMask.of(*(factor.expand(shape) for factor in mask.factors), pending=True)
    return NotImplemented


def factors_of(mask: Tensor | None, ndim: int) -> list[Tensor]:
    """The factors of any mask, with `ndim` axes. An axis along which one is only repeated has size 1."""
    factors = () if mask is None else mask.factors if isinstance(mask, FactoredMask) else (mask,)
    compact = [x[tuple(slice(None) if stride else slice(1) for stride in x.stride())] for x in factors]
    return [x[(None,) * (ndim - x.ndim)] for x in compact]
