"""A model of compiled per-token functions: one kernel each way, which reads its operands and writes its results."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from sp_train.planning.rehearsal.meter import Meter
from sp_train.planning.rehearsal.work import Work, size_of

_Trial = tuple[list[Tensor], TreeSpec, bool]
_tried: dict[Hashable, _Trial] = {}  # layers and tiles repeat themselves


def run_as_one_kernel(meter: Meter, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    leaves = tree_leaves((args, kwargs))
    operands = [x for x in leaves if isinstance(x, Tensor)]
    operands += [weight for x in leaves if isinstance(x, nn.Module) for weight in x.parameters()]
    kind = function, torch.is_grad_enabled(), *kwargs, *map(_describe, (*leaves, *operands))
    if kind not in _tried:
        with meter.paused():
            _tried[kind] = _try(function, args, kwargs)
    results, structure, saves_inputs = _tried[kind]
    # A function that is linear in what is trained, as a rotation is, keeps only its other operands.
    saved = [x for x in operands if saves_inputs or not x.requires_grad]
    return tree_unflatten(_OneKernel.apply(meter, results, saved, *operands), structure)


def _try(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> _Trial:
    """Its results' shapes, and whether its backward needs its inputs."""
    saved: list[bool] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.requires_grad), torch.empty):
        results, structure = tree_flatten(function(*args, **kwargs))
    return [torch.empty_like(x) for x in results], structure, any(saved)


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad
    return leaf if isinstance(leaf, int | float | str) else type(leaf)


class _OneKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, meter: Meter, results: list[Tensor], saved: list[Tensor], *operands: Tensor) -> Any:
        ctx.meter, ctx.operands = meter, [(x.shape, x.dtype) for x in operands]
        ctx.save_for_backward(*saved)
        meter.add(Work(launches=1, bytes=sum(map(size_of, (*operands, *results)))), "fused")
        return tuple(map(torch.empty_like, results))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.operands, ctx.needs_input_grad[3:], strict=True)
        results = [grads[0].new_empty(shape, dtype=dtype) if needed else None for (shape, dtype), needed in wanted]
        made = [x for x in results if x is not None]
        sums_over_tokens = any(x.ndim == 1 for x in made)  # a weight's gradient, in a second kernel
        moved = sum(map(size_of, (*ctx.saved_tensors, *grads, *made)))
        ctx.meter.add(Work(launches=1 + sums_over_tokens, bytes=moved), "fused")
        return None, None, None, *results
