"""Watches a user's hook in the decoder: whether it changes anything, and whether what it keeps enters the loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.compat.autograd import version_of
from sp_train.compat.torch import tensors_in
from sp_train.errors import UnsupportedModelError


@torch.compiler.disable
def watched_hook(
    name: str, on_change: Callable[[], None], after: bool, hook: Callable, module: nn.Module, *given: Any
) -> Any:
    """Calls `hook`. If it runs `after` the forward, the last of what it is `given` is the module's output."""
    guards = []

    def guarded(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(guarded, value))
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            guards.append(_Guard(name, value))
            return guards[-1].shown
        return value

    if after:
        given = *given[:-1], guarded(given[-1])
    before = [(x, version_of(x)) for x in tensors_in(given)]
    result = hook(module, *given)

    handed_on = given if result is None else (*given[:-1], result) if after else result
    now = [(id(x), version_of(x)) for x in tensors_in(handed_on)]
    if now != [(id(x), version) for x, version in before]:
        on_change()
        return given[-1] if after and result is None else result
    if not guards:
        return result
    copies = {id(guard.shown): guard.arm() for guard in guards}

    def copied(value: Any) -> Any:
        return tuple(map(copied, value)) if type(value) is tuple else copies.get(id(value), value)

    return copied(given[-1] if result is None else result)


class _Guard:
    """A hook is shown an alias of an output, and the model goes on with a copy of the alias.

    So if the alias gets any other gradient than the copy's, the hook has put one rank's states into the loss.
    """

    def __init__(self, name: str, output: Tensor) -> None:
        self.shown = output.view_as(output)
        self._expected: list[Tensor | None] = []  # empty until it is armed
        expected = self._expected  # the graph must not hold `self`, which holds the graph

        def check(gradient: Tensor) -> None:
            if expected and gradient is not expected[0]:
                raise UnsupportedModelError(
                    f"The loss uses states that {name} has kept, but on each rank that hook sees only the rank's own "
                    "tokens. Read whole states from output_hidden_states=True, or in a hook on the backbone."
                )
            expected[:] = [None] * len(expected)

        self.shown.register_hook(check)

    def arm(self) -> Tensor:
        """The copy to go on with."""
        copy, expected = self.shown.clone(), self._expected
        expected.append(None)
        assert copy.grad_fn is not None
        copy.grad_fn.register_hook(lambda gradients, _: expected.__setitem__(0, gradients[0]))
        return copy
