"""The rule for `scaled_dot_product_attention`, which is where diffusers' attention processors end up."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sp_train.diffusion.masks import factors_of
from sp_train.diffusion.runs import Runs
from sp_train.diffusion.tensor import (
    Call,
    ShardedTensor,
    TokenAxis,
    aligned,
    as_whole,
    refuse_custom_function,
    report_undivided,
    rule,
    sharded,
)
from sp_train.memory.randomness import own_randomness
from sp_train.operator.arguments import AttentionArguments, AttentionOptions, ShardSizes
from sp_train.operator.function import attend_shards
from sp_train.strategies.function import SavedAttention

# diffusers hides a key by adding -10000 to its score, which bf16 rounds to -9984. Its weight is then exactly 0.
HIDDEN = -9984.0
_kept: ContextVar[Iterator[SavedAttention] | None] = ContextVar("kept", default=None)


@contextmanager
def keeping(saved: Iterator[SavedAttention]) -> Iterator[None]:
    """Inside, each call of sharded attention takes the next of `saved`, to keep its result there or to reuse it."""
    token = _kept.set(saved)
    try:
        yield
    finally:
        _kept.reset(token)


@rule("", functional.scaled_dot_product_attention)
def _scaled_dot_product_attention(call: Call) -> Any:
    return _attention(*call.args, **call.kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`query`, `key` and `value` are `[batch, heads, tokens, dim]`."""
    lead = next((x for x in (query, key, value) if isinstance(x, ShardedTensor)), None)
    if lead is None or any(x.ndim != 4 for x in (query, key, value)) or lead.axis.dim == 3:
        return NotImplemented
    axis, factors = lead.axis, factors_of(attn_mask, 4)

    def on_this_rank(rows: TokenAxis, k: Tensor, v: Tensor) -> ShardedTensor:
        q = aligned(query, rows, 4)
        mask = reduce(torch.logical_and, [aligned(factor, rows, 4) for factor in factors]) if factors else None
        with own_randomness(query.device, rows.group.rank) if dropout_p else nullcontext():
            out = functional.scaled_dot_product_attention(
                q, k, v, attn_mask=mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
            )
        return sharded(out, rows)

    if axis.dim == 0:  # such as attention over time, when the places are sharded
        return on_this_rank(axis, aligned(key, axis, 4), aligned(value, axis, 4))
    queries, keys = _tokens(axis, query), _tokens(axis, key, value)
    if axis.dim == 1 or queries.runs.length < 2:
        return NotImplemented

    # Gathering a short text moves less than exchanging the video's queries would.
    few_keys = keys.runs.length * max(axis.group.size - 1, 1) < queries.runs.length / 2
    if not is_causal and (few_keys or not isinstance(key, ShardedTensor)):
        return on_this_rank(queries, as_whole(key), as_whole(value))
    padding = _as_padding(factors)
    if is_causal and not (padding and queries.runs == keys.runs and keys.runs.in_rank_order):
        return NotImplemented
    if padding is None or any(len(x) != len(query) for x in (key, value)):
        report_undivided("attention under a mask or bias that differs from query to query", axis)
        return on_this_rank(queries, as_whole(key), as_whole(value))

    refuse_custom_function()
    sharding, (real_queries, real_keys) = axis.sharding, padding
    settings, size = sharding.settings, axis.group.size
    if real_keys is not None:  # the operator counts keys in rank order
        real_keys = torch.cat([keys.at(3).take(real_keys, rank) for rank in range(size)], 3)
    options = AttentionOptions(
        sharding.strategy, is_causal, kv_sharded=True, equal_lengths=False, window=None, softcap=None, scale=scale,
        dropout=dropout_p, deterministic=settings.deterministic, joint_position="front",
        head_degree=settings.head_degree_for(size),
    )  # fmt: skip
    q, k, v = (aligned(x, rows, 4).transpose(1, 2) for x, rows in ((query, queries), (key, keys), (value, keys)))
    given = AttentionArguments(q, k, v, real_keys, None, None, None, None, None, options)
    sizes = [ShardSizes(*counts, mask_rows=1) for counts in zip(queries.counts, keys.counts, strict=True)]
    kept = next(_kept.get() or iter(()), None)
    out = attend_shards(given, axis.group, settings, sizes, queries.counts, keys.counts, kept).transpose(1, 2)
    return sharded(out if real_queries is None else out * aligned(real_queries, queries, 4), queries)


def _tokens(like: TokenAxis, *tensors: Tensor) -> TokenAxis:
    """How the tokens of these tensors are divided, or would be."""
    divided = (x.axis for x in tensors if isinstance(x, ShardedTensor) and x.axis.dim == 2)
    return next(divided, replace(like, dim=2, runs=Runs.even(tensors[0].shape[2], like.group.size)))


def _as_padding(factors: list[Tensor]) -> tuple[Tensor | None, Tensor | None] | None:
    """Which queries and which keys are real, if that is all that the mask says. A query of padding gives zeros."""
    queries, keys = [], []
    for factor in factors:
        if factor.shape[2] > 1 and factor.shape[3] == 1 and factor.dtype == torch.bool:
            queries.append(factor)
        elif factor.shape[2] == 1 and factor.shape[3] > 1 and (real := _real_keys(as_whole(factor))) is not None:
            keys.append(real)
        else:
            return None
    return reduce(torch.logical_and, queries) if queries else None, reduce(torch.logical_and, keys) if keys else None


def _real_keys(mask: Tensor) -> Tensor | None:
    """`[batch or 1, 1, 1, keys]`, from a mask that hides the same keys from all heads and changes no other score."""
    if mask.requires_grad:
        return None
    if mask.dtype == torch.bool and mask.shape[1] == 1:
        return mask
    real = mask if mask.dtype == torch.bool else mask > HIDDEN
    fits = (real == real[:, :1]).all()
    if mask.dtype != torch.bool:  # a softmax ignores what is added to all of its scores
        highest = mask.amax(3, keepdim=True)
        fits = fits & (real == (mask == highest)).all() & (highest > HIDDEN / 2).all()
    return real[:, :1] if fits else None
