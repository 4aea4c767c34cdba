"""Notices attention that is not `sp_train.attention` inside a region, where it would see one shard of the keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sp_train.compat.subclass import running_modules
from sp_train.errors import UnsupportedModelError
from sp_train.operator.scope import current_scope

REMEDY = "Call sp_train.attention there, and pass kv_sharded=False if every rank holds all the keys."
_SOFTMAXES = (torch.softmax, Tensor.softmax, functional.softmax)


class RefuseOtherAttention(TorchFunctionMode):
    """Inside, PyTorch's own attention over a split sequence is an error. So is a softmax over its square of scores."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention or func is functional.multi_head_attention_forward:
            key = args[1] if len(args) > 1 else kwargs["key"]
            _refuse_split_keys(func.__name__, key.shape[0 if func is functional.multi_head_attention_forward else -2])
        elif func in _SOFTMAXES and args and args[0].ndim > 2 and args[0].shape[-1] == args[0].shape[-2]:
            _refuse_split_keys("softmax", args[0].shape[-1])
        return func(*args, **kwargs)


@torch.compiler.disable
def _refuse_split_keys(function: str, keys: int) -> None:
    scope = current_scope()
    for sequence in scope.sequences if scope is not None and scope.group.size > 1 else ():
        if sequence.local == keys:
            module = next(running_modules(), None)
            raise UnsupportedModelError(
                f"{type(module).__name__} calls {function} inside the region of {sequence.name!r}, so each rank "
                f"would attend to its own {keys} keys alone. {REMEDY}"
            )
