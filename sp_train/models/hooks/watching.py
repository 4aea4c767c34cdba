"""Watches a user's code in the decoder: whether a hook changes anything, and whether what is kept enters the loss.

A term of the loss that is made from one rank's states would be silently wrong, so its backward raises.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from sp_train.compat.autograd import version_of
from sp_train.compat.origins import is_foreign
from sp_train.compat.torch import global_forward_hooks, replaced_hook, tensors_in
from sp_train.errors import UnsupportedModelError
from sp_train.models.changes import Change


@torch.compiler.disable
def watched_hook(
    change: Change,
    modifying: set[Change],
    is_used_by_peer: Callable[[], bool],
    hook: Callable,
    module: nn.Module,
    *given: Any,
) -> Any:
    """Calls `hook`, and adds it to `modifying` if it changes anything. `given` is the arguments, and then any output.

    `is_used_by_peer` says later whether other code in the layer may be using what this hook keeps, token by token.
    """
    guards: dict[int, _Guard] = {}

    def guarded(value: Tensor) -> Tensor:
        if not (value.requires_grad and torch.is_grad_enabled()):
            return value
        guard = _Guard(change, is_used_by_peer, value)
        guards[id(guard.shown)] = guard
        return guard.shown

    given = _mapped(guarded, given)
    before = [(id(x), version_of(x)) for x in tensors_in(given)]
    result = hook(module, *given)

    if result is None:  # it may have changed them in place
        result = given[-1] if change.kind == "hook" or len(given) == 1 else given
    handed_on = (*given[:-1], result) if change.kind == "hook" else result
    if [(id(x), version_of(x)) for x in tensors_in(handed_on)] != before:
        modifying.add(change)
        return result
    for guard in guards.values():
        guard.arm()
    return _mapped(lambda x: guards[id(x)].copy() if id(x) in guards else x, result)


@contextmanager
def refusing_global_changes() -> Iterator[None]:
    """Inside, a user's hook on all modules may change nothing. It is in no one layer, so it cannot be tried."""

    def checked(hook: Callable, module: nn.Module, *given: Any) -> Any:
        before = {(id(x), version_of(x)) for x in tensors_in(given)}
        result = hook(module, *given)
        if not {(id(x), version_of(x)) for x in tensors_in((given, result))} <= before:
            raise UnsupportedModelError(
                f"A hook that is registered for all modules changes the tensors of {type(module).__name__}, which has "
                "only this rank's tokens. Register it on the modules that it is meant for."
            )
        return result

    with ExitStack() as stack:
        for table in global_forward_hooks():
            for number in [number for number, hook in table.items() if is_foreign(hook)]:
                stack.enter_context(replaced_hook([table], number, checked))
        yield


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Inside plain tuples and dicts only. A hook may rely on the identity of anything else."""
    if type(value) is tuple:
        return tuple(_mapped(function, item) for item in value)
    if type(value) is dict and "hidden_states" in value:
        return value | {"hidden_states": _mapped(function, value["hidden_states"])}
    return function(value) if isinstance(value, Tensor) else value


class _Guard:
    """A hook is shown an alias of a tensor, and the model goes on with a copy of the alias.

    So if the alias gets any other gradient than the copy's, the hook has put one rank's states into the loss.
    """

    def __init__(self, change: Change, is_used_by_peer: Callable[[], bool], value: Tensor) -> None:
        self.shown = value.view_as(value)
        expected: list[Tensor | None] = []  # empty until it is armed
        self._expected = expected

        def check(gradient: Tensor) -> None:  # it must not hold `self`, or the graph would hold itself
            if expected and gradient is not expected[0] and not is_used_by_peer():
                _refuse(change)
            expected[:] = [None] * len(expected)

        self.shown.register_hook(check)

    def arm(self) -> None:
        self._expected.append(None)

    def copy(self) -> Tensor:
        copy, expected = self.shown.clone(), self._expected
        assert copy.grad_fn is not None
        copy.grad_fn.register_hook(lambda gradients, _: expected.__setitem__(0, gradients[0]))
        return copy


@contextmanager
def guarding_attributes(change: Change) -> Iterator[None]:
    """For what a forward stores on its module, such as `self.aux_loss`. In a tile, that has lost its gradient."""
    own = vars(change.module)
    before = dict(own)
    yield
    for name, value in own.items():
        stored = isinstance(value, Tensor) and value is not before.get(name) and value.is_floating_point()
        if stored and torch.is_grad_enabled() and (value.requires_grad or not value.ndim):
            own[name] = value.detach().requires_grad_().clone()
            own[name].register_hook(partial(_refuse, change))


def _refuse(change: Change, *_: Any) -> NoReturn:
    raise UnsupportedModelError(
        f"The loss uses a value that {change.description} has kept, but on each rank that code sees only the rank's "
        "own tokens. Read whole states from output_hidden_states=True, or in a hook on the backbone."
    )
