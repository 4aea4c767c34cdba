"""Names the module at which a sharded model parts from the plain one."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from sp_train.batch.partition import Partition
from sp_train.models.context import active_context

# By name, in the order in which the modules finished: the first tensor in, the first tensor out, and the partition.
Trace = dict[str, tuple[Tensor | None, Tensor | None, Partition | None]]


@contextmanager
def tracing(model: nn.Module) -> Iterator[Trace]:
    trace: Trace = {}
    names = _names(model)

    def record(module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        context = active_context()
        trace.setdefault(
            names[module], (_first((*args, *kwargs.values())), _first(output), context.partition if context else None)
        )

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        yield trace


def first_to_differ(sharded: Trace, plain: Trace) -> str | None:
    """The innermost module that made something else of the same input."""
    for name, (given, made, partition) in sharded.items():
        if (
            name in plain
            and _same(given, plain[name][0], partition)
            and _same(made, plain[name][1], partition) is False
        ):
            return name
    return None


def where_raised(error: BaseException, model: nn.Module) -> str | None:
    """The innermost of the model's own modules that was running. An error inside a plain layer is its caller's."""
    names = _names(model)
    running = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [m for m in running if isinstance(m, nn.Module) and not type(m).__module__.startswith("torch.")]
    return next((names[module] for module in reversed(modules) if module in names), None)


def _names(model: nn.Module) -> dict[nn.Module, str]:
    def label(name: str, module: nn.Module) -> str:
        return f"{name} ({type(module).__name__})" if name else type(module).__name__

    return {module: label(name, module) for name, module in model.named_modules()}


def _first(values: Any) -> Tensor | None:
    values = values if isinstance(values, tuple | list) else [values]
    return next((value.detach().clone() for value in values if type(value) is Tensor), None)


def _same(local: Tensor | None, whole: Tensor | None, partition: Partition | None) -> bool | None:
    """None if their shapes do not let them be compared."""
    if local is None or whole is None or partition is None or whole.shape[:2] != partition.unpadded.shape:
        return None
    local, whole = partition.take(local) if local.shape == whole.shape else local, partition.take(whole)
    if local.shape != whole.shape:
        return None
    return bool((local * 1.0 - whole * 1.0).norm() <= 1e-4 * (whole * 1.0).norm())  # ids, floats or complex
