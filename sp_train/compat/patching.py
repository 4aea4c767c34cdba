"""The three ways in which sp_train changes other code.

    patch, replace          a library's function or class, until `disable`
    shadowed, surrounded    one object, inside a `with` block
    intercept               one module's forward, or another of its methods, for good

In each, our function is handed the one that it stands in for, so a patch that was there before still runs.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch

_undo = ExitStack()
_INTERCEPTED = "_sp_train_intercepted"  # on an object: an `_Interception` by the name of each method
_WRAPPER = "_sp_train_wrapper"  # on a wrapper of `intercept`: its id, and its key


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


def require_names(owner: object, *names: str) -> None:
    """Before we write another library's private names. If one had moved, nothing would read ours."""
    if lost := [name for name in names if not hasattr(owner, name)]:
        kind = owner if isinstance(owner, type) else type(owner)
        raise AttributeError(
            f"{kind.__name__} has no {lost[0]} in this release of {kind.__module__.partition('.')[0]}, and sp_train "
            "relies on it. Install a release that sp_train is tested with."
        )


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
    return shadowed(target, name, functools.update_wrapper(functools.partial(around, own), own, updated=()))


@dataclass(frozen=True)
class _Under:
    """What one of our wrappers was put around."""

    method: Callable[..., Any] | None  # None is the class's own, looked up late, since FSDP changes the class
    patches: list[Callable[..., Any]]  # all that others had put on the object, which `method` may still call


@dataclass
class _Interception:
    """It lives on the object, and the wrappers are bound methods, so that a deep copy is a model of its own."""

    arounds: dict[object, Callable[..., Any]] = field(default_factory=dict)  # innermost first
    under: WeakKeyDictionary["_Key", _Under] = field(default_factory=WeakKeyDictionary)
    active: "_Key | None" = None  # the wrapper that runs `arounds`. One that was overwritten passes its calls on.


class _Key:
    """Stands for one wrapper, in an object and in its deep copies."""

    def __deepcopy__(self, memo: dict) -> "_Key":
        return self


def intercept(target: object, around: Callable[..., Any], name: str = "forward") -> None:
    """Makes `target.forward(...)` call `around(target, inner, ...)`, where `inner` is the forward that it had.

    Bind any state with `functools.partial`, which a deep copy follows, and not in a closure. Of several functions,
    the one that came last is outermost. The same function again keeps its place, and takes the new state.
    """
    getattr(target, name)
    interception = vars(target).setdefault(_INTERCEPTED, {}).setdefault(name, _Interception())
    interception.arounds[getattr(around, "func", around)] = around
    reclaim(target)


def reclaim(target: object) -> None:
    """Intercepts again any method that has been overwritten. What was put there becomes the `inner` one.

    A wrapper that names ours as `__wrapped__`, such as Accelerate's autocast, stays outside.
    """
    for name, interception in vars(target).get(_INTERCEPTED, {}).items():
        current = vars(target).get(name)
        patches, key = _down_to_ours(current)
        if key is None:
            if current is not None and interception.active is not None:
                patches += interception.under[interception.active].patches
            key = _Key()
            interception.under[key] = _Under(current, patches)
            vars(target)[name] = MethodType(_wrapper(type(target), name, key), target)
        interception.active = key


def interceptors(target: object, name: str = "forward") -> dict[object, Callable[..., Any]]:
    """What `intercept` was given for this method, by its function."""
    interception = vars(target).get(_INTERCEPTED, {}).get(name)
    return interception.arounds if interception else {}


def instance_patches(target: object, name: str = "forward") -> list[Callable[..., Any]]:
    """What others have put on this one object in place of the method: under our wrapper, if it has one."""
    patches, key = _down_to_ours(vars(target).get(name))
    return patches if key is None else vars(target)[_INTERCEPTED][name].under[key].patches


def outer_patches(target: object, name: str = "forward") -> list[Callable[..., Any]]:
    """What others have put around our wrapper."""
    patches, key = _down_to_ours(vars(target).get(name))
    return [] if key is None else patches


def layers_of(function: Any) -> Iterator[Any]:
    """The plain functions and callable objects in a method, a partial or a decorated function, outermost first."""
    while function is not None:
        inner = getattr(function, "__wrapped__", None)
        if isinstance(function, MethodType):
            yield from layers_of(function.__func__)
            return
        if isinstance(function, functools.partial):
            yield from layers_of(function.func)
        else:
            yield function
        function = inner


def _down_to_ours(method: Any) -> tuple[list[Callable[..., Any]], _Key | None]:
    """The layers of a method above the first wrapper of `intercept`, and that wrapper's key."""
    above: list[Callable[..., Any]] = []
    for layer in layers_of(method):
        marked, key = getattr(layer, _WRAPPER, (None, None))
        if marked == id(layer):  # `functools.wraps` copies the mark
            return above, key
        above.append(layer)
    return above, None


def _wrapper(kind: type, name: str, key: _Key) -> Callable[..., Any]:
    @functools.partial(torch.compiler.disable, recursive=False)  # what it calls may still be compiled
    def wrapper(target: Any, /, *args: Any, **kwargs: Any) -> Any:
        interception: _Interception = vars(target)[_INTERCEPTED][name]
        call = interception.under[key].method or MethodType(getattr(type(target), name), target)
        if key is interception.active:
            for around in interception.arounds.values():
                call = functools.partial(around, target, call)
        return call(*args, **kwargs)

    # The Trainer reads the signature. Accelerate follows `__wrapped__` to unwrap, and must stop here.
    vars(wrapper).pop("__wrapped__", None)
    vars(wrapper).update({"__signature__": inspect.signature(getattr(kind, name)), _WRAPPER: (id(wrapper), key)})
    wrapper.__name__ = name
    return wrapper
