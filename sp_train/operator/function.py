"""`sp_train.attention`: checks, learns the geometry, and hands the rows that take part to the strategies."""

from dataclasses import replace
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor

from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group, resolve_group
from sp_train.kernels import Scores
from sp_train.layout.cost import ACCELERATOR, CPU
from sp_train.operator.arguments import ArgumentError, Arguments, Borders, borders
from sp_train.operator.bias import alibi, dense_mask
from sp_train.operator.exchange import Held, exchange_lengths, gather_padding
from sp_train.operator.geometry import Geometry, Tokens, prepare
from sp_train.operator.scope import Scope, current_scope
from sp_train.settings import current_settings
from sp_train.strategies.blocks import PositionBias
from sp_train.strategies.function import attend


@torch.compiler.disable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    strategy: str = "auto",
    causal: bool = False,
    attention_mask: Tensor | None = None,
    cu_seqlens: Borders | None = None,
    cu_seqlens_k: Borders | None = None,
    kv_sharded: bool = True,
    equal_lengths: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    deterministic: bool | None = None,
    joint: tuple[Tensor, Tensor, Tensor] | None = None,
    joint_position: str = "front",
    head_degree: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """This rank's rows of attention over the whole sequence. Every rank of the group must call it.

    `q`, `k` and `v` are `[batch, local_tokens, heads, dim]`: contiguous shards in rank order, of any lengths.
    Returns `[batch, local_tokens, heads, value_dim]`, plus the `joint` rows. docs/operator.md explains the options.
    """
    settings, scope = current_settings(), current_scope()
    if scope is not None and group in (None, scope.group.handle):
        ranks = scope.group if scope.sequences else Group(index=scope.group.index)
    else:
        ranks, scope = resolve_group(group), None
    if scope is not None and not scope.sequences:
        head_degree = None
    elif head_degree is None and ranks.size == (settings.size or ranks.size) and group is None:
        head_degree = settings.head_degree_for(ranks.size)
    deterministic = settings.deterministic if deterministic is None else deterministic
    given = Arguments(
        q, k, v, strategy, causal, attention_mask, cu_seqlens, cu_seqlens_k, kv_sharded, equal_lengths, window,
        softcap, sinks, alibi_slopes, scale, dropout, deterministic, joint, joint_position, head_degree,
    )  # fmt: skip
    if given.needs_lengths:
        out = _sharded(given, ranks, *_lengths(given, ranks, scope))
    else:
        given.check(ranks.size)
        out = _sharded(given, _alone(ranks), [Held.of(given)], (q.shape[1],), (k.shape[1],))
    return _agree_on_joint_rows(out, given, ranks) if dropout and given.joint_tokens[0] else out


def _lengths(
    given: Arguments, group: Group, scope: Scope | None
) -> tuple[list[Held], tuple[int, ...], tuple[int, ...]]:
    """What each rank holds, and how many of its queries and keys are not a split's padding."""
    if group.size > 1 and scope is None and not given.equal_lengths:
        held = exchange_lengths(given, group)
    else:
        given.check(group.size)
        held = [Held.of(given)] * group.size
    queries, keys, _ = zip(*held, strict=True)
    if scope is not None and scope.sequences:
        queries = scope.lengths("q", queries[0])
        keys = scope.lengths("k", keys[0]) if given.kv_sharded else keys
    return held, queries, keys if given.kv_sharded else keys[:1]


def _alone(group: Group) -> Group:
    """A group of one, which draws other random numbers than the group's other ranks."""
    return group if group.size == 1 else Group(index=dist.get_rank())


def _sharded(
    given: Arguments, group: Group, held: list[Held], q_lengths: tuple[int, ...], k_lengths: tuple[int, ...]
) -> Tensor:
    q, mask, settings = given.q, given.attention_mask, current_settings()
    batch, front = len(q), given.joint_position == "front"
    q_held, k_held, mask_rows = zip(*held, strict=True)
    queries = Tokens(q_lengths, q_held, given.joint_tokens[0], front)
    keys = Tokens(k_lengths, k_held[: len(k_lengths)], given.joint_tokens[1], front)
    queries, keys = _with_samples(given, queries, keys)

    local_rows = False
    if mask is not None and mask.ndim == 2:
        queries, keys = _with_padding(given, mask.bool(), queries, keys, group)
        mask = None
    elif mask is not None:
        local_rows = _has_local_rows(mask, mask_rows, queries, keys)
        if mask.shape[1:3] == (1, 1) and not (local_rows or mask.is_floating_point()):  # it only hides keys
            keys, mask = replace(keys, padding=_edges(mask[:, 0, 0].bool().expand(batch, -1))), None

    left, right = given.window or (None, None)
    geometry = Geometry(
        batch=batch,
        queries=queries,
        keys=keys,
        window=(left, 0 if given.causal else right),
        shape=(q.shape[2], given.k.shape[2], q.shape[3], q.element_size()),
        rank=group.rank,
        nodes=group.nodes,
        hardware=CPU if q.device.type == "cpu" else ACCELERATOR,
        strategy=given.strategy,
        head_degree=given.head_degree,
        head_chunks=settings.head_chunks,
    )
    prepared = prepare(geometry)
    terms: list[PositionBias] = []
    if mask is not None:
        terms.append(dense_mask(mask, local_rows, geometry, prepared, group))
    if given.alibi_slopes is not None:
        terms.append(alibi(given.alibi_slopes, q.dtype, geometry, prepared))

    tensors = [q, given.k, given.v]
    if given.joint is not None:
        tensors = [torch.cat([j, x] if front else [x, j], dim=1) for j, x in zip(given.joint, tensors, strict=True)]
    q_rows, k_rows = prepared.queries.rows, prepared.keys.rows
    q, k, v = (rows.take(x.flatten(0, 1)) for rows, x in zip((q_rows, k_rows, k_rows), tensors, strict=True))
    scale = q.shape[2] ** -0.5 if given.scale is None else given.scale
    scores = Scores(scale, given.softcap, dropout=given.dropout, deterministic=given.deterministic)
    bias = (lambda *tile: reduce(torch.add, (term(*tile) for term in terms))) if terms else None
    group = group if given.kv_sharded else _alone(group)
    out = attend(q, k, v, prepared.plan, group, scores, sinks=given.sinks, bias=bias, kernel=settings.kernel)
    shape = tensors[0].shape[:2]
    return q_rows.spread(out, shape.numel()).view(*shape, *out.shape[1:])


def _with_samples(given: Arguments, queries: Tokens, keys: Tokens) -> tuple[Tokens, Tokens]:
    batch = len(given.q)

    def of_batch(name: str, value: Borders | None, side: Tokens, what: str) -> tuple[int, ...]:
        row = borders(name, value) or (0, side.total)
        if row[-1] != side.total:
            raise ArgumentError(
                f"{name} ends at {row[-1]}, but a batch row has {side.total} {what} on all ranks together. "
                "Pass the borders of the whole row, joint tokens included, and cu_seqlens_k where the keys' differ."
            )
        return (0, *(index * side.total + border for index in range(batch) for border in row[1:]))

    for_keys = ("cu_seqlens", given.cu_seqlens) if given.cu_seqlens_k is None else ("cu_seqlens_k", given.cu_seqlens_k)
    return (
        replace(queries, borders=of_batch("cu_seqlens", given.cu_seqlens, queries, "queries")),
        replace(keys, borders=of_batch(*for_keys, keys, "keys")),
    )


def _with_padding(given: Arguments, keep: Tensor, queries: Tokens, keys: Tokens, group: Group) -> tuple[Tokens, Tokens]:
    """A 2D mask hides keys. In self-attention it marks the same queries as padding, and their output is zero."""
    tokens = given.k.shape[1]
    own, joint = keep, keep.new_ones(len(keep), keys.joint)
    if keep.shape[1] > tokens:
        joint, own = keep.split([keys.joint, tokens], 1) if keys.front else keep.split([tokens, keys.joint], 1)[::-1]
    if given.kv_sharded:
        own = gather_padding(own[:, : keys.lengths[group.rank]], keys.lengths, given.q.device, group)

    def padding(joint: Tensor) -> tuple[int, ...]:
        return _edges(torch.cat([joint.cpu(), own.cpu()] if keys.front else [own.cpu(), joint.cpu()], dim=1))

    if given.kv_sharded and given.cu_seqlens_k is None and queries.lengths == keys.lengths:
        of_queries = joint if queries.joint == keys.joint else keep.new_ones(len(keep), queries.joint)
        queries = replace(queries, padding=padding(of_queries))
    return queries, replace(keys, padding=padding(joint))


def _edges(keep: Tensor) -> tuple[int, ...]:
    """Where padding starts and ends, in turn."""
    ends = keep.new_ones(1)
    return tuple(keep.flatten().diff(prepend=ends, append=ends).nonzero().flatten().tolist())


def _has_local_rows(mask: Tensor, rows: tuple[int, ...], queries: Tokens, keys: Tokens) -> bool:
    local = tuple(held + queries.joint for held in queries.held)
    if mask.shape[3] != keys.total or not (rows == local or set(rows) in ({1}, {queries.total})):
        raise ArgumentError(
            f"A 4D attention_mask needs all {keys.total} keys as columns. As rows it needs all {queries.total} "
            f"queries, each rank's own {list(local)}, or 1. Got {mask.shape[3]} columns, and {list(rows)} rows."
        )
    return rows == local


def _agree_on_joint_rows(out: Tensor, given: Arguments, group: Group) -> Tensor:
    """Shards that each compute the joint rows drop other scores. So each rank's result counts for a part of them."""
    if group.size == 1:
        return out
    count, front = given.joint_tokens[0], given.joint_position == "front"
    pieces = list(out.tensor_split([count if front else out.shape[1] - count], dim=1))
    parts = pieces[not front].transpose(0, 1).tensor_split(group.size)
    pieces[not front] = all_gather(parts[group.rank], [len(part) for part in parts], group).transpose(0, 1)
    return torch.cat(pieces, dim=1)
