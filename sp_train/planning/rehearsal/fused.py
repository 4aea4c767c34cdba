"""A model of compiled per-token functions: one kernel each way, which reads its operands and writes its results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from sp_train.planning.rehearsal.meter import Meter
from sp_train.planning.rehearsal.work import Work, size_of


def run_as_one_kernel(meter: Meter, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `function` uncounted, to learn its results' shapes and whether its backward needs its inputs."""
    leaves, saves_inputs = tree_leaves((args, kwargs)), []
    operands = [x for x in leaves if isinstance(x, Tensor)]
    operands += [weight for x in leaves if isinstance(x, nn.Module) for weight in x.parameters()]
    with meter.paused(), torch.autograd.graph.saved_tensors_hooks(lambda x: saves_inputs.append(x.requires_grad), id):
        results, structure = tree_flatten(function(*args, **kwargs))
    # A function that is linear in what is trained, as a rotation is, keeps only its other operands.
    saved = [x for x in operands if any(saves_inputs) or not x.requires_grad]
    return tree_unflatten(_OneKernel.apply(meter, results, saved, *operands), structure)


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
