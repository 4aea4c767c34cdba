"""Logits for code that we do not know. They are never made whole if only the loss reads them, and are if it does."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from sp_train.compat.torch import map_tensors, tensors_in
from sp_train.errors import UnsupportedModelError
from sp_train.models.loss.logits import vocabulary_of

# Steps that treat each logit alone, such as a scale or a soft cap, if their other operands are numbers.
ELEMENTWISE = frozenset(
    """__add__ __mul__ __radd__ __rmul__ __sub__ __truediv__ add bfloat16 clamp contiguous div float half mul sub tanh
    to""".split()  # noqa: SIM905
)
DESCRIBING = (
    Tensor.size,
    Tensor.dim,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
)


class LazyLogits(Tensor):
    """Has the shape of the logits, and takes no memory until something reads its values."""

    head: nn.Module
    hidden: Tensor  # what the output layer was given
    finish: Callable[[Tensor], Tensor]  # from the output layer's result to this value
    made: Tensor | None

    @classmethod
    def of(cls, head: nn.Module, hidden: Tensor, finish: Callable[[Tensor], Tensor] = lambda x: x) -> "LazyLogits":
        one = finish(_RefuseBackward.apply(hidden))
        logits = one.expand(*hidden.shape[:-1], vocabulary_of(head)).as_subclass(cls)
        logits.head, logits.hidden, logits.finish, logits.made = head, hidden, finish, None
        return logits

    def whole(self) -> Tensor:
        if self.made is None:
            with torch.set_grad_enabled(self.hidden.requires_grad or torch.is_grad_enabled()):
                self.made = self.finish(self.head(self.hidden))
        return self.made

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        options, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and first.made is None and not tensors_in((args[1:], options)):
            if function in DESCRIBING:
                return super().__torch_function__(function, types, args, options)
            if getattr(function, "__name__", "") in ELEMENTWISE and "out" not in options:
                before, rest = first.finish, args[1:]
                return cls.of(first.head, first.hidden, lambda x: function(before(x), *rest, **options))
        args, options = map_tensors(lambda x: x.whole() if isinstance(x, cls) else x, (args, options))
        return function(*args, **options)


class _RefuseBackward(torch.autograd.Function):
    """A custom autograd function is handed the stand-in itself, so its gradient would end here."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor) -> Tensor:
        return hidden.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        raise UnsupportedModelError(
            "The model's forward hands its logits to a custom autograd function, which needs them whole. Set "
            "keep_logits=True in sp_train.enable."
        )
