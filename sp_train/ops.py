"""Differentiable ways to split, gather and pad a sequence. Each is the identity in a group of one.

Every backward is its forward's adjoint, but for `slice_with_whole_gradient`. Shards are contiguous and in rank order.
Unless `lengths` says otherwise, a dimension is cut as by `tensor_split`: the first ranks get one more.
"""

import zlib
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sp_train.comm.collectives import all_gather, all_to_all, gather_integers
from sp_train.comm.groups import Group, resolve_group
from sp_train.operator.arguments import ArgumentError, is_count, require

__all__ = [
    "gather_heads_scatter_sequence",
    "gather_sequence",
    "gather_sequence_scatter_heads",
    "pad",
    "padding_mask",
    "slice_sequence",
    "slice_with_whole_gradient",
    "unpad",
]

Ranks = dist.ProcessGroup | Group | None
Lengths = Sequence[int] | None


def slice_sequence(x: Tensor, dim: int = 1, *, lengths: Lengths = None, group: Ranks = None) -> Tensor:
    """This rank's shard of a tensor that every rank holds. Its gradient is zero outside the shard."""
    ranks, dim = resolve_group(group), _dim("dim", dim, x)
    sizes = _cuts("lengths", lengths, x.shape[dim], ranks)
    return x if ranks.size == 1 else x.narrow(dim, sum(sizes[: ranks.rank]), sizes[ranks.rank])


def slice_with_whole_gradient(
    x: Tensor, dim: int = 1, *, grad_scale: float = 1.0, lengths: Lengths = None, group: Ranks = None
) -> Tensor:
    """As `slice_sequence`, but backward gathers the shards' gradients on every rank, times `grad_scale`."""
    ranks, dim = resolve_group(group), _dim("dim", dim, x)
    sizes = _cuts("lengths", lengths, x.shape[dim], ranks)
    return x if ranks.size == 1 and grad_scale == 1 else _WholeGradient.apply(x, dim, sizes, grad_scale, ranks)


def gather_sequence(x: Tensor, dim: int = 1, *, lengths: Lengths = None, group: Ranks = None) -> Tensor:
    """All ranks' shards, end to end. Each rank's `lengths` save the small collective that finds them."""
    ranks = resolve_group(group)
    sizes = _held("lengths", lengths, x, "dim", dim, ranks)
    return x if ranks.size == 1 else all_gather(x.movedim(dim, 0), sizes, ranks).movedim(0, dim)


def gather_sequence_scatter_heads(
    x: Tensor, seq_dim: int = 1, head_dim: int = 2, *, lengths: Lengths = None, group: Ranks = None
) -> Tensor:
    """`[batch, local tokens, heads, dim]` -> `[batch, tokens, local heads, dim]`, for any number of heads."""
    ranks = resolve_group(group)
    tokens = _held("lengths", lengths, x, "seq_dim", seq_dim, ranks)
    heads = _cuts("heads", None, x.shape[_dim("head_dim", head_dim, x)], ranks)
    return _trade(x, head_dim, heads, seq_dim, tokens, ranks)


def gather_heads_scatter_sequence(
    x: Tensor,
    seq_dim: int = 1,
    head_dim: int = 2,
    *,
    lengths: Lengths = None,
    heads: int | None = None,
    group: Ranks = None,
) -> Tensor:
    """The inverse of `gather_sequence_scatter_heads`. The number of all `heads` saves the collective that finds it."""
    ranks = resolve_group(group)
    require(heads is None or is_count(heads), "heads", heads, "the number of heads on all ranks together")
    shares = _held(
        "heads", None if heads is None else _cuts("heads", None, heads, ranks), x, "head_dim", head_dim, ranks
    )
    tokens = _cuts("lengths", lengths, x.shape[_dim("seq_dim", seq_dim, x)], ranks)
    return _trade(x, seq_dim, tokens, head_dim, shares, ranks)


def pad(
    x: Tensor, dim: int = 1, *, value: float = 0, multiple: int | None = None, group: Ranks = None
) -> tuple[Tensor, int]:
    """`x` padded at its end to a `multiple` (by default of the group's size), and how much was added."""
    dim, multiple = _dim("dim", dim, x), resolve_group(group).size if multiple is None else multiple
    require(is_count(multiple) and multiple > 0, "multiple", multiple, "a whole number above 0")
    padding = -x.shape[dim] % multiple
    return torch.nn.functional.pad(
        x, (0, 0) * (x.ndim - 1 - dim) + (0, padding), value=value
    ) if padding else x, padding


def unpad(x: Tensor, padding: int, dim: int = 1) -> Tensor:
    """`x` without its last `padding` entries."""
    length = x.shape[_dim("dim", dim, x)]
    require(is_count(padding) and padding <= length, "padding", padding, f"a whole number from 0 to {length}")
    return x.narrow(dim, 0, length - padding) if padding else x


def padding_mask(length: int, *, device: torch.device | str | None = None, group: Ranks = None) -> Tensor:
    """`[local tokens]`, true where this rank's shard of a padded sequence holds one of its `length` real tokens."""
    require(is_count(length), "length", length, "the number of tokens before padding")
    real = torch.ones(length, dtype=torch.bool, device=device)
    return slice_sequence(pad(real, 0, group=group)[0], 0, group=group)


class _WholeGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, lengths: list[int], scale: float, group: Group) -> Tensor:
        ctx.way_back = dim, lengths, scale, group
        return slice_sequence(x, dim, lengths=lengths, group=group).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dim, lengths, scale, group = ctx.way_back
        return gather_sequence(grad * scale, dim, lengths=lengths, group=group), None, None, None, None


def _trade(x: Tensor, scatter: int, cuts: list[int], gather: int, sizes: list[int], group: Group) -> Tensor:
    """Cuts one dimension into `cuts` and joins the ranks' `sizes` of another, in one all-to-all."""
    require(scatter % x.ndim != gather % x.ndim, "head_dim", gather, "another dimension than seq_dim")
    if group.size == 1:
        return x
    pieces = x.split(cuts, scatter)
    shapes = [list(pieces[group.rank].shape) for _ in sizes]
    for shape, size in zip(shapes, sizes, strict=True):
        shape[gather] = size
    send, receive = [piece.numel() for piece in pieces], [prod(shape) for shape in shapes]
    flat = all_to_all(torch.cat([piece.flatten() for piece in pieces]), send, receive, group)
    return torch.cat([piece.view(shape) for piece, shape in zip(flat.split(receive), shapes, strict=True)], gather)


def _dim(name: str, dim: int, x: Tensor) -> int:
    require(isinstance(x, Tensor), "x", x, "a tensor")
    require(isinstance(dim, int) and -x.ndim <= dim < x.ndim, name, dim, f"a dimension of x, which is {list(x.shape)}")
    return dim % x.ndim


def _cuts(name: str, lengths: Lengths, total: int, group: Group) -> list[int]:
    if lengths is None:
        return [total // group.size + (rank < total % group.size) for rank in range(group.size)]
    fits = len(lengths) == group.size and all(map(is_count, lengths)) and sum(lengths) == total
    require(fits, name, lengths, f"{group.size} counts, one for each rank, that add up to {total}")
    return list(lengths)


def _held(name: str, sizes: Lengths, x: Tensor, dim_name: str, dim: int, group: Group) -> list[int]:
    """Each rank's size along `dim`: as promised, or from the ranks, which then compare the rest of their shapes."""
    if sizes is not None:
        mine = x.shape[_dim(dim_name, dim, x)]
        fits = len(sizes) == group.size and all(map(is_count, sizes)) and sizes[group.rank] == mine
        require(fits, name, sizes, f"{group.size} counts that give rank {group.rank} the {mine} that it holds")
        return list(sizes)
    shape = list(x.shape)
    mine = shape.pop(dim) if -x.ndim <= dim < x.ndim else -1  # raised below, once the others have been told
    everyone = gather_integers([mine, zlib.crc32(repr((shape, x.dtype)).encode())], group)
    _dim(dim_name, dim, x)
    if any(digest != everyone[0][1] or size < 0 for size, digest in everyone):
        raise ArgumentError(
            f"x must have the same dtype and shape on every rank, but for {dim_name}={dim}. "
            f"Rank {group.rank} has {x.dtype} {list(x.shape)}."
        )
    return [size for size, _ in everyone]
