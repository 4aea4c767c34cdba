"""The two ways of changing another library: for as long as sp_train is enabled, or on one object for a while."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

_undo = ExitStack()


def patch(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Makes `owner.name(...)` call `around(original, ...)`, until `undo_patches`. A second call does nothing.

    A name that the library has dropped is an `AttributeError`, and not a patch that never runs.
    """
    original = getattr(owner, name)
    if getattr(original, "_sp_train_patch", None) is around:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(wrapper)["_sp_train_patch"] = around
    replace(owner, name, wrapper)


def replace(owner: object, name: str, value: object) -> None:
    """Sets an attribute that a class or a module has or inherits, until `undo_patches`."""
    getattr(owner, name)
    if name in vars(owner):
        on_undo(functools.partial(setattr, owner, name, vars(owner)[name]))
    else:
        on_undo(functools.partial(delattr, owner, name))
    setattr(owner, name, value)


def on_undo(callback: Callable[[], object]) -> None:
    _undo.callback(callback)


def undo_patches() -> None:
    _undo.close()


@contextmanager
def shadowed(target: object, name: str, value: object) -> Iterator[None]:
    """Inside, this one object has `value` in place of its own or its class's attribute."""
    own = vars(target)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def surrounded(target: object, name: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Inside, this one object's method calls `around(its own, ...)`, and keeps its signature."""
    own = getattr(target, name)
    return shadowed(target, name, functools.wraps(own)(functools.partial(around, own)))
