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

_REARRANGING = {"pad", "bool", "to", "view", "reshape", "unsqueeze", "transpose", "expand", "__getitem__"}
_PRODUCTS = {"__and__", "bitwise_and", "logical_and", "mul"}


class FactoredMask(Tensor):
    """A mask that is the logical and of its `factors`, which broadcast to its shape."""

    factors: tuple[Tensor, ...]

    @staticmethod
    def of(*factors: Tensor) -> "FactoredMask":
        shape = torch.broadcast_shapes(*(factor.shape for factor in factors))
        mask = factors[0].expand(shape).as_subclass(FactoredMask)
        mask.factors = factors
        return mask

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if args and isinstance(args[0], FactoredMask) else None
        if first is not None:
            with without_subclasses():
                shape, is_boolean = first.shape, first.dtype == torch.bool
                if name in ("size", "dim") or (name == "__get__" and not isinstance(func(first), Tensor)):
                    return func(*args, **kwargs)
            if name == "bool" and is_boolean:
                return first
            both = len(args) == 2 and isinstance(args[1], FactoredMask)
            if name in _PRODUCTS and both and is_boolean and args[1].dtype == torch.bool:
                return FactoredMask.of(*first.factors, *args[1].factors)
            if name == "repeat" and len(first.factors) == 1:
                repeated = func(torch.empty(shape, device="meta"), *args[1:], **kwargs).shape
                if len(repeated) == len(shape) and all(n in (1, m) for n, m in zip(shape, repeated, strict=True)):
                    return FactoredMask.of(first.factors[0].expand(repeated))
        args, kwargs = map_instances(FactoredMask, lambda mask: reduce(torch.logical_and, mask.factors), (args, kwargs))
        result = func(*args, **kwargs)
        rearranged = first is not None and name in _REARRANGING and type(result) is Tensor
        return FactoredMask.of(result) if rearranged else result


def factors_of(mask: Tensor | None, ndim: int) -> list[Tensor]:
    """The factors of any mask, with `ndim` axes. An axis along which one is only repeated has size 1."""
    factors = () if mask is None else mask.factors if isinstance(mask, FactoredMask) else (mask,)
    compact = [x[tuple(slice(None) if stride else slice(1) for stride in x.stride())] for x in factors]
    return [x[(None,) * (ndim - x.ndim)] for x in compact]
