"""Logits that are never made whole: learns what a model does to them, to do the same to each tile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.compat.origins import is_foreign
from sp_train.compat.torch import module_hooks
from sp_train.compat.zero import whole_shape
from sp_train.errors import UnsupportedModelError

StandIn = Callable[[nn.Module, Tensor], Tensor]  # (the output layer, its input) -> what passes for its result


class DeferredLogits(Tensor):
    """One token's worth of zeros that stands in for the output layer's result, and records the steps applied to it.

    So a model's own scaling or soft-capping is reproduced exactly, with no knowledge of its family.
    """

    hidden: Tensor  # what the output layer was given
    finish: Callable[[Tensor], Tensor]  # from the output layer's result to this value

    @classmethod
    def of(cls, head: nn.Module, hidden: Tensor) -> "DeferredLogits":
        logits = hidden.new_zeros(1, 1, vocabulary_of(head)).as_subclass(cls)
        logits.hidden, logits.finish = hidden, lambda made: made
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        if name == "detach" and not torch.is_grad_enabled():
            return args[0]  # inside ZeRO-3's marker on a module's outputs, whose backward passes the gradient on
        changed = [args[0]] if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) else []
        changed += [result] if isinstance(result, cls) else []
        if changed:
            operands = (*args, *kwargs.values())
            if any(isinstance(x, Tensor) and not isinstance(x, cls) and x.requires_grad for x in operands):
                raise UnsupportedModelError(
                    "The model applies trained parameters to its logits, which the tiled loss cannot follow. "
                    "Set keep_logits=True in sp_train.enable."
                )
            makers = [x.finish if isinstance(x, cls) else None for x in operands]

            def finish(logits: Tensor) -> Tensor:
                values: list[Any] = [make(logits) if make else x for make, x in zip(makers, constants, strict=True)]
                made = func(*values[:count], **dict(zip(names, values[count:], strict=True)))
                return values[0] if made is None else made

            constants, count, names = [None if isinstance(x, cls) else x for x in operands], len(args), list(kwargs)
            hidden = next(x.hidden for x in operands if isinstance(x, cls))
            for tensor in changed:
                tensor.hidden, tensor.finish = hidden, finish
        return result


class _Deferring(nn.Module):
    """Takes the output layer's place. The real one is called once, later, so its engine's hooks also fire once."""

    def __init__(self, head: nn.Module, stand_in: StandIn) -> None:
        super().__init__()
        vars(self).update(head=head, stand_in=stand_in)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["head"], name)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.stand_in(self.head, hidden)


def vocabulary_of(head: Any) -> int:
    if not hasattr(head, "weight"):  # a wrapper, such as a Sequential
        head = [part for part in head.modules() if hasattr(part, "weight")][-1]
    return whole_shape(head.weight)[0]


def is_hooked(head: nn.Module | None) -> bool:
    """Whether a user's hook waits for the output layer's whole input, result or gradient."""
    return head is not None and any(is_foreign(hook) for part in head.modules() for hook in module_hooks(part))


@contextmanager
def deferring(model: nn.Module, head: nn.Module, stand_in: StandIn) -> Iterator[None]:
    """Inside, the model's calls of `head` give what `stand_in` makes."""
    parent, name = next((m, name) for m in _outermost_first(model) for name, part in m.named_children() if part is head)
    setattr(parent, name, _Deferring(head, stand_in))
    try:
        yield
    finally:
        setattr(parent, name, head)


def _outermost_first(model: nn.Module) -> Iterator[nn.Module]:
    queue = [model]
    for module in queue:
        yield module
        queue.extend(module.children())
