"""The rules for operations that rearrange: where the token axis goes, and which tokens each rank then holds."""

from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from sp_train.diffusion.arithmetic import only_first_is_sharded
from sp_train.diffusion.runs import Run, Runs
from sp_train.diffusion.tensor import Call, ShardedTensor, TokenAxis, aligned, rule, sharded

MOST_ROWS = 64  # that a reshape may merge into the token axis. Each adds a run for every rank.


def _outline(x: Any) -> Any:
    """A tensor of the whole shape, on which PyTorch works out an operation's shape. A scalar may be a size."""
    return torch.empty((), dtype=x.dtype, device="meta").expand(x.shape) if x.ndim else x


def _with_own_tokens(shape: torch.Size, axis: TokenAxis) -> list[int]:
    return [axis.own if dim == axis.dim else size for dim, size in enumerate(shape)]


@rule("view reshape flatten unflatten squeeze unsqueeze view_as reshape_as")
def _reshape(call: Call) -> Any:
    if not call.args or any(isinstance(value, torch.dtype) for value in (*call.args, *call.kwargs.values())):
        return NotImplemented
    x, shape = call.args[0], call.mapped(_outline).shape
    if not isinstance(x, ShardedTensor):
        return x.reshape(shape)
    axis = _axis_after_reshape(x.shape, x.axis, shape) if shape.numel() else None
    return NotImplemented if axis is None else sharded(x.local.reshape(_with_own_tokens(shape, axis)), axis)


def _axis_after_reshape(old: torch.Size, axis: TokenAxis, new: torch.Size) -> TokenAxis | None:
    outer, inner = prod(old[: axis.dim]), prod(old[axis.dim + 1 :])
    candidates = [(dim, prod(new[:dim]), prod(new[dim + 1 :])) for dim, size in enumerate(new) if size > 1]
    for dim, new_outer, new_inner in candidates:
        if (new_outer, new_inner) == (outer, inner):
            return axis.at(dim)
    for dim, new_outer, new_inner in candidates:
        rows, remainder = divmod(max(outer, new_outer), min(outer, new_outer))
        if not remainder and rows <= MOST_ROWS:
            repeats, periods = (rows, 1) if outer > new_outer else (1, rows)
            if runs := axis.runs.reshaped(repeats, periods, inner, new_inner):
                return TokenAxis(dim, runs, axis.sharding)
    return None


@rule("transpose swapaxes permute movedim t", Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
def _permute(call: Call) -> Any:
    if not only_first_is_sharded(call):
        return NotImplemented
    x = call.args[0]
    marker = torch.empty([2 if dim == x.axis.dim else 1 for dim in range(x.ndim)], device="meta")
    return sharded(call.on(x.local), x.axis.at(call.on(marker).shape.index(2)))


@rule("expand expand_as broadcast_to repeat")
def _expand(call: Call) -> Any:
    if not call.args:
        return NotImplemented
    x, shape = call.args[0], call.mapped(_outline).shape
    if not isinstance(x, ShardedTensor):
        return x.expand(shape)
    axis = x.axis.at(x.axis.dim + len(shape) - x.ndim)
    if call.name != "repeat":
        return sharded(x.local.expand(_with_own_tokens(shape, axis)), axis)
    if shape[axis.dim] != axis.runs.length or 0 in shape:
        return NotImplemented
    before = [1] * (len(shape) - x.ndim) + list(x.shape)
    return sharded(x.local.repeat([new // old for new, old in zip(shape, before, strict=True)]), axis)


@rule("cat concat concatenate stack")
def _join(call: Call) -> Any:
    parts, dim = call.argument(0, "tensors"), call.argument(1, "dim", call.kwargs.get("axis", 0))
    lead = max((x for x in parts if isinstance(x, ShardedTensor)), key=lambda x: x.shape.numel())
    axis, ndim = lead.axis, lead.ndim
    if any(x.ndim != ndim for x in parts):
        return NotImplemented
    if call.name == "stack":
        result = torch.stack([aligned(x, axis, ndim) for x in parts], dim)
        return sharded(result, axis.at(axis.dim + (dim % (ndim + 1) <= axis.dim)))
    if dim % ndim != axis.dim:
        return sharded(torch.cat([aligned(x, axis, ndim) for x in parts], dim), axis)

    # A whole part, such as the text, is shared out as well. So no token is on two ranks.
    shards: list[Tensor] = []
    runs: list[Run] = []
    for x in parts:
        if isinstance(x, ShardedTensor) and x.axis.dim == axis.dim:
            shard, of_part = x.local, x.axis.runs
        else:
            of_part = Runs.even(x.shape[dim], axis.group.size)
            shard = replace(axis, runs=of_part).take(x.whole() if isinstance(x, ShardedTensor) else x)
        shards.append(shard)
        runs.extend(of_part.runs)
    return sharded(torch.cat(shards, dim), replace(axis, runs=Runs.of(runs)))


@rule("split split_with_sizes chunk unbind")
def _cut(call: Call) -> Any:
    if not only_first_is_sharded(call):
        return NotImplemented
    x = call.args[0]
    axis, dim = x.axis, call.argument(1 if call.name == "unbind" else 2, "dim", 0) % x.ndim
    if dim != axis.dim:
        return sharded(call.on(x.local), axis.at(axis.dim - (call.name == "unbind" and dim < axis.dim)))
    lengths = [1] if call.name == "unbind" else [part.shape[dim] for part in call.on(_outline(x))]
    if 1 in lengths:  # a single token would broadcast, so it is never sharded
        return NotImplemented
    axes = [replace(axis, runs=axis.runs.between(*span)) for span in pairwise([0, *accumulate(lengths)])]
    return tuple(map(sharded, x.local.split([part.own for part in axes], dim), axes))


@rule("narrow")
def _narrow(call: Call) -> Any:
    if len(call.args) != 4 or not only_first_is_sharded(call):
        return NotImplemented
    x, dim, start, length = call.args
    start += x.shape[dim] if start < 0 else 0
    return _select(x, (*[slice(None)] * (dim % x.ndim), slice(start, start + length)))


@rule("__getitem__")
def _read(call: Call) -> Any:
    return _select(*call.args)


@rule("__setitem__")
def _write(call: Call) -> Any:
    x, index, value = call.args
    target = _select(x, index)
    if target is NotImplemented or getattr(value, "ndim", 0) > target.ndim:
        return NotImplemented
    target.local[...] = aligned(value, target.axis, target.ndim) if isinstance(value, Tensor) else value
    return None


def _select(x: Tensor, index: Any) -> Any:
    """`x[index]`, for an index of numbers, slices, `None` and `...`."""
    entries = list(index) if isinstance(index, tuple) else [index]
    basic = all(entry is None or entry is ... or type(entry) in (int, slice) for entry in entries)
    if not isinstance(x, ShardedTensor) or not basic:
        return NotImplemented
    rest = [slice(None)] * (x.ndim - sum(type(entry) in (int, slice) for entry in entries))
    gap = entries.index(...) if ... in entries else len(entries)
    entries[gap : gap + 1] = rest
    position = [at for at, entry in enumerate(entries) if entry is not None][x.axis.dim]
    if type(entries[position]) is int:
        return NotImplemented
    runs, rank = x.axis.runs, x.axis.group.rank
    start, stop, step = entries[position].indices(runs.length)
    if step != 1 or stop - start == 1:
        return NotImplemented
    dim = sum(type(entry) is not int for entry in entries[:position])
    axis, first = TokenAxis(dim, runs.between(start, stop), x.axis.sharding), runs.between(0, start).count(rank)
    entries[position] = slice(first, first + axis.own)
    return sharded(x.local[tuple(entries)], axis)


@rule("", torch.nn.functional.pad)
def _pad(call: Call) -> Any:
    if not only_first_is_sharded(call):
        return NotImplemented
    x = call.args[0]
    axis, amounts, mode = x.axis, list(call.argument(1, "pad")), call.argument(2, "mode", "constant")
    at = 2 * (x.ndim - 1 - axis.dim)
    if any(amounts[at : at + 2]):  # the ranks that hold the first and the last token take the padding
        (before, after), runs = amounts[at : at + 2], axis.runs.runs
        if mode != "constant" or min(before, after) < 0 or not runs:
            return NotImplemented
        first, last = runs[0].rank, runs[-1].rank
        amounts[at : at + 2] = before if first == axis.group.rank else 0, after if last == axis.group.rank else 0
        axis = replace(axis, runs=Runs.of([(first, before), *runs, (last, after)]))
    elif at < len(amounts) and mode != "constant":
        return NotImplemented
    return sharded(torch.nn.functional.pad(x.local, amounts, mode, call.argument(3, "value")), axis)
