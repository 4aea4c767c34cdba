"""The rules for operations that compute. Each treats every token alone, or adds up the ranks' parts of a sum."""

from typing import Any

import torch
from torch import Tensor

from sp_train.comm.collectives import all_reduce
from sp_train.diffusion.tensor import (
    Call,
    ShardedTensor,
    TokenAxis,
    aligned,
    refuse_custom_function,
    report_undivided,
    rule,
    sharded,
)
from sp_train.memory.randomness import own_randomness

_ELEMENTWISE = """add sub rsub mul div true_divide floor_divide remainder neg pow square sqrt rsqrt reciprocal exp log
    log1p abs sign sin cos tanh erf sigmoid relu leaky_relu elu gelu silu mish softplus clamp clamp_min clamp_max clip
    minimum maximum lerp addcmul addcdiv masked_fill nan_to_num isnan isinf isfinite eq ne lt le gt ge logical_and
    logical_or logical_not bitwise_and bitwise_or bitwise_not floor ceil round polar complex conj
    copy fill zero where"""
_OPERATORS = """__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __floordiv__ __mod__ __pow__
    __rpow__ __neg__ __and__ __or__ __xor__ __invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__"""
# For operations along some axes: the position of the `dim` argument, and its default. None means all axes.
_DIM_ARGUMENTS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(["sum", "mean", "var", "std", "amax", "amin", "max", "min", "any", "all", "cumsum"], (1, None)),
    **dict.fromkeys(["softmax", "log_softmax", "logsumexp"], (1, None)),
    **dict.fromkeys(["norm", "vector_norm", "linalg_vector_norm", "repeat_interleave"], (2, None)),
    "normalize": (2, 1),
    "glu": (1, -1),
}


def _tensors(call: Call) -> list[Tensor]:
    return [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, Tensor)]


def only_first_is_sharded(call: Call) -> bool:
    tensors = [x for x in _tensors(call) if isinstance(x, ShardedTensor)]
    return len(tensors) == 1 and bool(call.args) and tensors[0] is call.args[0]


@rule(f"{_ELEMENTWISE} {' '.join(f'{name}_' for name in _ELEMENTWISE.split())} {_OPERATORS}")
def _elementwise(call: Call) -> Any:
    tensors = _tensors(call)
    if call.writes:
        lead = call.args[0]
    else:
        lead = max((x for x in tensors if isinstance(x, ShardedTensor)), key=lambda x: x.shape.numel())
    if not isinstance(lead, ShardedTensor) or (call.name == "where" and len(call.args) + len(call.kwargs) == 1):
        return NotImplemented
    ndim = max(x.ndim for x in tensors)
    axis = lead.axis.at(lead.axis.dim + ndim - lead.ndim)
    result = call.mapped(lambda x: aligned(x, axis, ndim))
    return lead if call.writes else result if result is NotImplemented else sharded(result, axis)


@rule(
    """to type_as type float double half bfloat16 bool long int cpu contiguous clone detach view_as_real empty_like
    zeros_like ones_like full_like new_empty new_zeros new_ones new_full embedding""",
    *(attribute.__get__ for attribute in (Tensor.data, Tensor.real, Tensor.imag)),  # type: ignore[attr-defined]
)
def _conversion(call: Call) -> Any:
    """Any tensor but the first gives only its dtype and device, or is a table."""
    if not call.args or call.name == "cpu" or (call.name == "embedding" and not _is_lookup(call)):
        return NotImplemented
    first, result = call.args[0], call.mapped(lambda x: x.local, ShardedTensor)
    keeps_tokens = isinstance(first, ShardedTensor) and isinstance(result, Tensor) and not call.name.startswith("new_")
    return sharded(result, first.axis) if keeps_tokens else result


def _is_lookup(call: Call) -> bool:
    by_token = not (call.kwargs.get("max_norm") or call.kwargs.get("scale_grad_by_freq"))
    return call.function is torch.nn.functional.embedding and by_token and only_first_is_sharded(call)


@rule("linear layer_norm rms_norm view_as_complex", "npu.npu_rms_norm.default", "npu.npu_geglu.default")
def _along_the_width(call: Call) -> Any:
    """On Ascend, diffusers calls the two `npu` operators by itself."""
    if not only_first_is_sharded(call):
        return NotImplemented
    x = call.args[0]
    axes = len(call.argument(1, "normalized_shape")) if call.name in ("layer_norm", "rms_norm") else 1
    return sharded(call.on(x.local), x.axis) if x.axis.dim < x.ndim - axes else NotImplemented


@rule("", torch.nn.functional.dropout)
def _dropout(call: Call) -> Any:
    x = call.args[0]
    if not (call.argument(1, "p", 0.5) and call.argument(2, "training", True)):
        return x
    with own_randomness(x.device, x.axis.group.rank):
        return sharded(call.on(x.local), x.axis)


@rule(" ".join(_DIM_ARGUMENTS))
def _along_axes(call: Call) -> Any:
    position, default = _DIM_ARGUMENTS.get(call.name, (2, None))
    given = call.argument(position, "dim", call.kwargs.get("axis", default))
    named = list(given) if isinstance(given, tuple | list) else [] if given is None else [given]
    if not only_first_is_sharded(call) or any(type(dim) is not int for dim in named):
        return NotImplemented
    x = call.args[0]
    dims = {dim % x.ndim for dim in named or range(x.ndim)}
    if x.axis.dim in dims:
        return _sum_over_tokens(call, dims) if call.name in ("sum", "mean") else NotImplemented
    result = call.on(x.local)
    kept = (result if isinstance(result, Tensor) else result[0]).ndim == x.ndim
    return sharded(result, x.axis.at(x.axis.dim - (0 if kept else sum(dim < x.axis.dim for dim in dims))))


def _sum_over_tokens(call: Call, dims: set[int]) -> Any:
    x = call.args[0]
    if not x.is_floating_point() or "dtype" in call.kwargs:
        return NotImplemented
    keepdim = call.argument(2, "keepdim", call.kwargs.get("keepdims", False))
    total = _add_up(x.local.sum(sorted(dims), keepdim, dtype=torch.promote_types(x.dtype, torch.float32)), x.axis)
    count = torch.Size(x.shape[dim] for dim in dims).numel()
    return (total / count if call.name == "mean" else total).to(x.dtype)


def _add_up(part: Tensor, axis: TokenAxis) -> Tensor:
    refuse_custom_function()
    return all_reduce(part.to(torch.promote_types(part.dtype, torch.float32)), axis.group).to(part.dtype)


@rule("matmul __matmul__ bmm mm")
def _product(call: Call) -> Any:
    if len(call.args) != 2 or min(x.ndim for x in call.args) < 2:
        return NotImplemented
    a, b = call.args
    ndim = max(a.ndim, b.ndim)
    lead = a if isinstance(a, ShardedTensor) else b
    dim = lead.axis.dim + ndim - lead.ndim
    axis = lead.axis.at(dim)
    if dim < ndim - 2:  # a batch axis
        return sharded(call.function(aligned(a, axis, ndim), aligned(b, axis, ndim)), axis)
    if dim == ndim - (1 if lead is a else 2):  # the axis that is summed over, as in linear attention
        return _add_up(call.function(aligned(a, axis.at(ndim - 1), ndim), aligned(b, axis.at(ndim - 2), ndim)), axis)
    if lead is b:
        return sharded(call.function(a, b.local), axis)
    if isinstance(b, ShardedTensor):
        report_undivided(call.name, b.axis)
        b = b.whole()
    return sharded(call.function(a.local, b), axis)


@rule("addmm")
def _product_and_bias(call: Call) -> Any:
    return call.args[1] @ call.args[2] + call.args[0] if len(call.args) == 3 and not call.kwargs else NotImplemented
