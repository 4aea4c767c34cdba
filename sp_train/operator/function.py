"""`sp_train.attention`: checks, learns the shards' lengths, and hands the rows that take part to the strategies."""

from dataclasses import replace
from functools import reduce
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from sp_train.arguments import CuSeqlens
from sp_train.batch.presharded import AttentionSetup
from sp_train.comm.agreement import Entries, gather_sizes
from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group, resolve_group
from sp_train.kernels import Scores
from sp_train.operator.arguments import AttentionArguments, AttentionOptions, ShardSizes
from sp_train.operator.bias import alibi, dense_mask
from sp_train.operator.masks import has_local_rows, padding_edges, with_padding, with_samples
from sp_train.operator.scope import Scope, current_scope
from sp_train.operator.shards import ContiguousShards, plan_shards
from sp_train.settings import Settings, current_settings
from sp_train.strategies.blocks import PositionBias
from sp_train.strategies.function import SavedAttention, attend


@torch.compiler.disable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    strategy: str = "auto",
    causal: bool = False,
    attention_mask: Tensor | None = None,
    cu_seqlens: CuSeqlens | None = None,
    cu_seqlens_k: CuSeqlens | None = None,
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
    joint_position: Literal["front", "rear"] = "front",
    head_degree: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """This rank's rows of attention over the whole sequence. Every rank of the group must call it.

    The ranks hold contiguous shards in rank order, of any lengths. docs/operator.md has the details.

    Args:
        q: `[batch, local queries, heads, dim]`.
        k: `[batch, local keys, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[batch, local keys, kv_heads, value_dim]`.
        strategy: "auto", "ulysses", "allgather" or "ring".
        causal: Hides later keys. With unequal numbers of queries and keys, it aligns bottom-right.
        attention_mask: `[batch, local keys]`, true for a token. Or `[batch or 1, heads or 1, rows, all keys]`,
            boolean or additive, whose rows are all queries, this rank's, or 1.
        cu_seqlens: Cumulative lengths of the samples that are packed in a whole row, from 0 to its length.
        cu_seqlens_k: The same for the keys, where theirs differ.
        kv_sharded: False if every rank holds all keys and values.
        equal_lengths: A promise that all ranks' shapes are equal, which saves the exchange of lengths.
        window: `(left, right)` keys that a query sees, inclusive. None on a side is unbounded.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sinks: `[heads]`, one more logit in each softmax.
        alibi_slopes: `[heads]` or `[batch, heads]`. Adds `-slope * distance` to the scores.
        scale: Multiplies the scores. By default `dim ** -0.5`.
        dropout: The rate, on the probabilities.
        deterministic: Asks the kernel for a reproducible backward. By default, as given to `enable`.
        joint: `(q, k, v)` of tokens that every rank holds whole, and that attend together with the sharded ones.
        joint_position: Whether those come before ("front") or after ("rear") the sharded ones.
        head_degree: How many ranks run Ulysses in a two-dimensional layout. By default, as given to `enable`.
        group: The process group that shares the sequence. By default, the one that `enable` built.

    Returns:
        `[batch, local queries + joint queries, heads, value_dim]`. A query that sees no key gives zeros.
    """
    settings, scope = current_settings(), current_scope()
    if scope is not None and scope.sequences:
        scope.usage.attended = True
    if scope is not None and group in (None, scope.group.handle):
        ranks = scope.group if scope.sequences else Group(index=scope.group.index)
    else:
        ranks, scope = resolve_group(group), None
    if scope is not None and not scope.sequences:
        head_degree = None
    elif head_degree is None and ranks.size == (settings.size or ranks.size) and group is None:
        head_degree = settings.head_degree_for(ranks.size)
    deterministic = settings.deterministic if deterministic is None else deterministic
    options = AttentionOptions(
        strategy, causal, kv_sharded, equal_lengths, window, softcap, scale, dropout, deterministic, joint_position,
        head_degree,
    )  # fmt: skip
    given = AttentionArguments(q, k, v, attention_mask, cu_seqlens, cu_seqlens_k, sinks, alibi_slopes, joint, options)
    if given.needs_lengths:
        out = attend_shards(given, ranks, settings, *_lengths(given, ranks, scope))
    else:
        given.check(ranks.size)
        out = attend_shards(given, _alone(ranks), settings, [given.sizes], (q.shape[1],), (k.shape[1],))
    return _agree_on_joint_rows(out, given, ranks) if dropout and given.joint_tokens[0] else out


def _lengths(
    given: AttentionArguments, group: Group, scope: Scope | None
) -> tuple[list[ShardSizes], tuple[int, ...], tuple[int, ...]]:
    """What each rank holds, and how many of its queries and keys are not a split's padding."""

    def describe() -> tuple[ShardSizes, Entries]:
        given.check(group.size)
        return given.sizes, given.common()

    if group.size > 1 and scope is None and not given.options.equal_lengths:
        held = [ShardSizes(*sizes) for sizes in gather_sizes(describe, len(ShardSizes._fields), group)]
    else:
        given.check(group.size)
        held = [given.sizes] * group.size
    queries, keys, _ = zip(*held, strict=True)
    if scope is not None and scope.sequences:
        queries = scope.lengths("q", queries[0])
        keys = scope.lengths("k", keys[0]) if given.options.kv_sharded else keys
    return held, queries, keys if given.options.kv_sharded else keys[:1]


def _alone(group: Group) -> Group:
    """A group of one, which draws other random numbers than the group's other ranks."""
    return group if group.size == 1 else Group(index=dist.get_rank())


def attend_shards(
    given: AttentionArguments,
    group: Group,
    settings: Settings,
    sizes: list[ShardSizes],
    q_lengths: tuple[int, ...],
    k_lengths: tuple[int, ...],
    kept: SavedAttention | None = None,
) -> Tensor:
    """`attention`, for checked arguments and known lengths: what each rank holds, and how much of that is real."""
    q, mask, options = given.q, given.attention_mask, given.options
    batch, front = len(q), options.joint_position == "front"
    q_held, k_held, mask_rows = zip(*sizes, strict=True)
    queries = ContiguousShards(batch, q_lengths, q_held, given.joint_tokens[0], front)
    keys = ContiguousShards(batch, k_lengths, k_held[: len(k_lengths)], given.joint_tokens[1], front)
    queries, keys = with_samples(given, queries, keys)

    local_rows = False
    if mask is not None and mask.ndim == 2:
        queries, keys = with_padding(given, mask.bool(), queries, keys, group)
        mask = None
    elif mask is not None:
        local_rows = has_local_rows(mask, mask_rows, queries, keys)
        if mask.shape[1:3] == (1, 1) and not (local_rows or mask.is_floating_point()):  # it only hides keys
            keys, mask = replace(keys, padding=padding_edges(mask[:, 0, 0].bool().expand(batch, -1))), None

    left, right = options.window or (None, None)
    setup = AttentionSetup.of(q, given.k, group, options.strategy, options.head_degree, settings.head_chunks)
    held = plan_shards(queries, keys, (left, 0 if options.causal else right), setup)
    terms: list[PositionBias] = []
    if mask is not None:
        terms.append(dense_mask(mask, local_rows, queries, held, group))
    if given.alibi_slopes is not None:
        terms.append(alibi(given.alibi_slopes, q.dtype, queries, keys, held))

    tensors = [q, given.k, given.v]
    if given.joint is not None:
        tensors = [torch.cat([j, x] if front else [x, j], dim=1) for j, x in zip(given.joint, tensors, strict=True)]
    q_rows, k_rows = held.queries.rows, held.keys.rows
    q, k, v = (rows.take(x.flatten(0, 1)) for rows, x in zip((q_rows, k_rows, k_rows), tensors, strict=True))
    scale = q.shape[2] ** -0.5 if options.scale is None else options.scale
    scores = Scores(scale, options.softcap, dropout=options.dropout, deterministic=options.deterministic)
    bias = (lambda *tile: reduce(torch.add, (term(*tile) for term in terms))) if terms else None
    group = group if options.kv_sharded else _alone(group)
    out = attend(q, k, v, held.plan, group, scores, sinks=given.sinks, bias=bias, kernel=settings.kernel, kept=kept)
    shape = tensors[0].shape[:2]
    return q_rows.spread(out, shape.numel()).view(*shape, *out.shape[1:])


def _agree_on_joint_rows(out: Tensor, given: AttentionArguments, group: Group) -> Tensor:
    """Shards that each compute the joint rows drop other scores. So each rank's result counts for a part of them."""
    if group.size == 1:
        return out
    count = given.joint_tokens[0]
    start = 0 if given.options.joint_position == "front" else out.shape[1] - count
    before, joint, after = out.tensor_split([start, start + count], dim=1)
    parts = joint.transpose(0, 1).tensor_split(group.size)
    joint = all_gather(parts[group.rank], [len(part) for part in parts], group).transpose(0, 1)
    return torch.cat([before, joint, after], dim=1)
