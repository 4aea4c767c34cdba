"""Adds up the tiles' gradients of each weight, in fp32."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.compat.patching import shadowed
from sp_train.compat.torch import without_gradient_hooks


class GradientSums:
    """Of `parameters`. Those of the plain linear layers in `module` are added by the matrix product that makes them.

    Otherwise each tile would write its gradient, and a second kernel would read it and the sum, and write the sum.
    """

    def __init__(self, parameters: Sequence[Tensor], module: nn.Module | None) -> None:
        self.totals: list[Tensor | None] = [None] * len(parameters)
        # peft freezes an adapter as it switches to another. Autograd then drops its gradient, and so do we.
        self._numbers = {parameter: number for number, parameter in enumerate(parameters) if parameter.requires_grad}
        self._module = module

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Around all tiles."""
        with ExitStack() as stack:
            stack.enter_context(without_gradient_hooks(self._numbers))
            for part in self._module.modules() if self._module is not None else ():
                if getattr(part.forward, "__func__", None) is _LINEAR:
                    stack.enter_context(shadowed(part, "forward", functools.partial(self._linear, part)))
            yield

    def add(self, outputs: Sequence[Tensor], grads: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor | None]:
        """Runs one tile's backward, and returns the gradients of its `inputs`."""
        if not outputs:
            return [None] * len(inputs)
        terms = torch.autograd.grad(outputs, (*inputs, *self._numbers), grads, allow_unused=True)
        for number, term in zip(self._numbers.values(), terms[len(inputs) :], strict=True):
            if term is not None:
                total = self.totals[number]
                self.totals[number] = term.to(_sum_dtype(term)) if total is None else total.add_(term)
        return list(terms[: len(inputs)])

    def add_product(self, weight: Tensor, left: Tensor, right: Tensor) -> None:
        number = self._numbers[weight]
        wider = {} if left.dtype == _sum_dtype(left) else {"out_dtype": torch.float32}
        if (total := self.totals[number]) is None:
            self.totals[number] = torch.mm(left, right, **wider)  # type: ignore[call-overload]
        else:
            torch.addmm(total, left, right, out=total, **wider)  # type: ignore[call-overload]

    def _linear(self, layer: Any, input: Tensor) -> Tensor:
        weight, kind = layer.weight, input.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        ordinary = type(weight) is nn.Parameter and type(input) is Tensor and not torch.compiler.is_compiling()
        if ordinary and weight in self._numbers and input.dtype == weight.dtype == dtype and _sums(input.device, dtype):
            return _Linear.apply(input, weight, layer.bias, self)
        return _LINEAR(layer, input)


_LINEAR = nn.Linear.forward


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sums: GradientSums) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.sums = weight, sums
        result = x.new_empty(*x.shape[:-1], len(weight))  # no view, since its user may change it in place
        rows, out = x.reshape(-1, x.shape[-1]), result.view(-1, len(weight))
        if bias is None:
            torch.mm(rows, weight.T, out=out)
        else:
            torch.addmm(bias.to(x.dtype), rows, weight.T, out=out)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        (x,), rows = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
        ctx.sums.add_product(ctx.weight, rows.T, x.reshape(-1, x.shape[-1]))
        dx = grad @ ctx.weight if ctx.needs_input_grad[0] else None
        return dx, None, rows.sum(0) if ctx.needs_input_grad[2] else None, None


def _sum_dtype(term: Tensor) -> torch.dtype:
    return torch.promote_types(term.dtype, torch.float32)


@functools.cache
def _sums(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a matrix product of this dtype can add to an fp32 sum in place. It is tried, since few back ends can."""
    if dtype in (torch.float32, torch.float64) or device.type == "meta":
        return True
    ones, total = torch.ones(8, 8, dtype=dtype, device=device), torch.full((8, 8), 2.0**-12, device=device)
    try:
        torch.addmm(total, ones.T, ones, out=total, out_dtype=torch.float32)
    except (NotImplementedError, RuntimeError):
        return False
    return bool((total == 8 + 2.0**-12).all())
