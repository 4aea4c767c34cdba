"""What a tile needs to run again in backward just as it ran in forward, besides its random numbers."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sp_train.compat.torch import map_tensors, tensors_in
from sp_train.errors import SequenceParallelError


class ModuleState:
    """The attributes of a module and its parts, as they are now.

    By the time of backward, peft may have switched adapters, `functional_call` has put the usual weights back, and a
    hook or training mode may have come or gone.
    """

    def __init__(self, module: nn.Module | None) -> None:
        attributes = [vars(part) for part in module.modules()] if module is not None else []
        # Weights, children and hooks lie in dicts of their own, and so does an adapter's scale.
        tables = [value for own in attributes for value in own.values() if isinstance(value, dict)]
        self._tables = [(table, dict(table.items())) for table in (*attributes, *tables)]

    @contextmanager
    def restored(self) -> Iterator[None]:
        changed = [(table, then, dict(table.items())) for table, then in self._tables if not _same(table, then)]
        for table, then, _ in changed:
            table.clear()
            table.update(then)
        try:
            yield
        finally:
            for table, _, now in changed:
                table.clear()
                table.update(now)


def _same(table: dict, other: dict) -> bool:
    return len(table) == len(other) and all(other.get(key, table) is value for key, value in table.items())


class OutsideTensors(TorchFunctionMode):
    """Finds the tensors that need a gradient, and that code takes from elsewhere than its arguments and its module.

    A steering vector or an external adapter is such a tensor. Use it under `no_grad`.
    """

    def __init__(self, known: Iterable[Tensor]) -> None:
        super().__init__()
        self.found: list[Tensor] = []
        self._seen = {id(tensor): tensor for tensor in known}

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.found += self._new((args, kwargs))
        result = function(*args, **kwargs or {})
        self._new(result)  # a view of a weight claims to need a gradient, even under `no_grad`
        return result

    def _new(self, values: Any) -> list[Tensor]:
        new = {id(x): x for x in tensors_in(values) if x.requires_grad and id(x) not in self._seen}
        self._seen |= new
        return list(new.values())


class Detaching(TorchFunctionMode):
    """Inside, code that uses one of these tensors gets a leaf in its place, where a tile's backward ends."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.leaves = {tensor: tensor.detach().requires_grad_() for tensor in tensors}

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        args, kwargs = map_tensors(lambda x: self.leaves.get(x, x), (args, kwargs or {}))
        return function(*args, **kwargs)


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a backward that builds no graph. Torch's `once_differentiable` may let its result pass for a constant."""

    @functools.wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise SequenceParallelError(
                "A sharded model has no double backward, so create_graph=True cannot be used with it. Take gradient "
                "penalties and Hessian products on a model with another attention name."
            )
        return backward(*args)

    return checked
