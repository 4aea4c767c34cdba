"""Differentiable ways to split, gather and pad a sequence. Each is the identity in a group of one.

Every backward is its forward's adjoint, but for `slice_with_whole_gradient`. Shards are contiguous and in rank order.
Unless `lengths` says otherwise, a dimension is cut as by `tensor_split`: the first ranks get one more.
`lengths` is a count of tokens for each rank. `group` is a process group, by default the one that `enable` built.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sp_train.arguments import is_count, require
from sp_train.comm.agreement import Entries, gather_sizes
from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group, rank_and_size, resolve_group
from sp_train.comm.heads import Splits, heads_to_tokens, tokens_to_heads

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
    """This rank's shard of a tensor that every rank holds: `[..., tokens, ...]` -> `[..., local tokens, ...]` at `dim`.

    Its gradient is zero outside the shard. It does not communicate.
    """
    (rank, size), dim = rank_and_size(group), _dim("dim", dim, x)
    sizes = _split_sizes("lengths", lengths, x.shape[dim], size)
    return x if size == 1 else x.narrow(dim, sum(sizes[:rank]), sizes[rank])


def slice_with_whole_gradient(
    x: Tensor, dim: int = 1, *, grad_scale: float = 1.0, lengths: Lengths = None, group: Ranks = None
) -> Tensor:
    """As `slice_sequence`, but backward gathers the shards' gradients on every rank, times `grad_scale`."""
    ranks, dim = resolve_group(group), _dim("dim", dim, x)
    sizes = _split_sizes("lengths", lengths, x.shape[dim], ranks.size)
    return x if ranks.size == 1 and grad_scale == 1 else _SliceWithWholeGradient.apply(x, dim, sizes, grad_scale, ranks)


def gather_sequence(x: Tensor, dim: int = 1, *, lengths: Lengths = None, group: Ranks = None) -> Tensor:
    """All ranks' shards, end to end: `[..., local tokens, ...]` -> `[..., tokens, ...]` at `dim`.

    Passing `lengths` saves the small collective that finds them.
    """
    ranks = resolve_group(group)
    sizes = _held("lengths", lengths, x, "dim", dim, ranks)
    return x if ranks.size == 1 else all_gather(x.movedim(dim, 0), sizes, ranks).movedim(0, dim)


def gather_sequence_scatter_heads(
    x: Tensor, seq_dim: int = 1, head_dim: int = 2, *, lengths: Lengths = None, group: Ranks = None
) -> Tensor:
    """`[batch, local tokens, heads, dim]` -> `[batch, tokens, local heads, dim]`, for any number of heads.

    `seq_dim` and `head_dim` say where the tokens and the heads are. `lengths` saves the collective that finds them.
    """
    ranks = resolve_group(group)
    tokens = _held("lengths", lengths, x, "seq_dim", seq_dim, ranks)
    heads = _split_sizes("heads", None, x.shape[_dim("head_dim", head_dim, x)], ranks.size)
    return _exchange(tokens_to_heads, x, (seq_dim, head_dim), tokens, heads, ranks)


def gather_heads_scatter_sequence(
    x: Tensor,
    seq_dim: int = 1,
    head_dim: int = 2,
    *,
    lengths: Lengths = None,
    heads: int | None = None,
    group: Ranks = None,
) -> Tensor:
    """`[batch, tokens, local heads, dim]` -> `[batch, local tokens, heads, dim]`, undoing the function above.

    `lengths` says how the tokens are cut. The number of all `heads` saves the collective that finds it.
    """
    ranks = resolve_group(group)
    require(heads is None or is_count(heads), "heads", heads, "the number of heads on all ranks together")
    promised = None if heads is None else _split_sizes("heads", None, heads, ranks.size)
    shares = _held("heads", promised, x, "head_dim", head_dim, ranks)
    tokens = _split_sizes("lengths", lengths, x.shape[_dim("seq_dim", seq_dim, x)], ranks.size)
    return _exchange(heads_to_tokens, x, (seq_dim, head_dim), tokens, shares, ranks)


def pad(
    x: Tensor, dim: int = 1, *, value: float = 0, multiple: int | None = None, group: Ranks = None
) -> tuple[Tensor, int]:
    """`x` padded with `value` at the end of `dim` to a `multiple` (by default the group's size), and by how much."""
    dim, multiple = _dim("dim", dim, x), rank_and_size(group)[1] if multiple is None else multiple
    require(is_count(multiple) and multiple > 0, "multiple", multiple, "a whole number above 0")
    padding = -x.shape[dim] % multiple
    if not padding:
        return x, 0
    return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, padding), value=value), padding


def unpad(x: Tensor, padding: int, dim: int = 1) -> Tensor:
    """`x` without its last `padding` entries along `dim`."""
    length = x.shape[_dim("dim", dim, x)]
    require(is_count(padding) and padding <= length, "padding", padding, f"a whole number from 0 to {length}")
    return x.narrow(dim, 0, length - padding) if padding else x


def padding_mask(length: int, *, device: torch.device | str | None = None, group: Ranks = None) -> Tensor:
    """`[local tokens]`, true where this rank's shard of a padded sequence holds one of its `length` real tokens."""
    require(is_count(length), "length", length, "the number of tokens before padding")
    real = torch.ones(length, dtype=torch.bool, device=device)
    return slice_sequence(pad(real, 0, group=group)[0], 0, group=group)


class _SliceWithWholeGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, lengths: list[int], scale: float, group: Group) -> Tensor:
        ctx.way_back = dim, lengths, scale, group
        return slice_sequence(x, dim, lengths=lengths, group=group).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dim, lengths, scale, group = ctx.way_back
        return gather_sequence(grad * scale, dim, lengths=lengths, group=group), None, None, None, None


def _exchange(
    direction: Callable[..., list[Tensor]],
    x: Tensor,
    dims: tuple[int, int],
    tokens: list[int],
    heads: list[int],
    group: Group,
) -> Tensor:
    """One all-to-all. `dims` are those of the tokens and the heads, of which each rank has `tokens` or `heads`."""
    require(dims[0] % x.ndim != dims[1] % x.ndim, "head_dim", dims[1], "another dimension than seq_dim")
    if group.size == 1:
        return x
    splits = Splits(tokens, [range(*ends) for ends in pairwise(accumulate(heads, initial=0))])
    (result,) = direction([(x.movedim(dims, (0, 1)), splits)], group)
    return result.movedim((0, 1), dims).contiguous()


def _dim(name: str, dim: int, x: Tensor) -> int:
    require(isinstance(x, Tensor), "x", x, "a tensor")
    require(isinstance(dim, int) and -x.ndim <= dim < x.ndim, name, dim, f"a dimension of x, which is {list(x.shape)}")
    return dim % x.ndim


def _split_sizes(name: str, lengths: Lengths, total: int, size: int) -> list[int]:
    if lengths is None:
        return [total // size + (rank < total % size) for rank in range(size)]
    fits = len(lengths) == size and all(map(is_count, lengths)) and sum(lengths) == total
    require(fits, name, lengths, f"{size} counts, one for each rank, that add up to {total}")
    return list(lengths)


def _held(name: str, sizes: Lengths, x: Tensor, dim_name: str, dim: int, group: Group) -> list[int]:
    """Each rank's size along `dim`: as promised, or from the ranks, which then compare the rest of their shapes."""
    if sizes is not None:
        mine = x.shape[_dim(dim_name, dim, x)]
        fits = len(sizes) == group.size and all(map(is_count, sizes)) and sizes[group.rank] == mine
        require(fits, name, sizes, f"{group.size} counts that give rank {group.rank} the {mine} that it holds")
        return list(sizes)

    def describe() -> tuple[list[int], Entries]:
        index, shape = _dim(dim_name, dim, x), list(x.shape)
        return [shape.pop(index)], {"the dtype of x": x.dtype, f"the shape of x apart from {dim_name}": shape}

    return [size for (size,) in gather_sizes(describe, 1, group)]
