"""The function behind the `sp_` attention names."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.partition import with_dummy_token, without_dummy_token
from sp_train.compat.transformers import PLAIN_ATTENTION
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.kernels import Scores
from sp_train.models.context import CachedMask, ShardedMask, TileMask, active_context
from sp_train.models.hooks.keywords import keywords_read, refuse_unread
from sp_train.models.hooks.latent import Expand, read_expansion
from sp_train.models.hooks.masks import NOT_PARALLELIZED
from sp_train.strategies.function import attend


@torch.compiler.disable
def sharded_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    expand_latents: Expand | None = None,
    is_causal: bool | None = None,
    **unread: Any,
) -> tuple[Tensor, None]:
    """From this rank's `[1, heads, tokens, dim]` to `[1, tokens, heads, dim]`. The mask alone says who sees whom.

    With `expand_latents`, `key` and `value` are what it makes the keys and values from.
    """
    refuse_unread(module, unread, _read_by_plain_attention(type(module).forward))
    if isinstance(attention_mask, TileMask):
        same = dropout, scaling, softcap, s_aux, position_bias, expand_latents, is_causal
        whole = partial(_on_rows, module, attention_mask.whole, same)
        rows = [x.squeeze(0).transpose(0, 1) for x in (query, key, value)]
        return attention_mask.across_tokens(whole, rows)[None], None
    cached = isinstance(attention_mask, CachedMask)
    if not cached and (not isinstance(attention_mask, ShardedMask) or attention_mask.plan is None):
        if active_context() is None:
            raise SequenceParallelError(NOT_PARALLELIZED)
        if refusal := getattr(attention_mask, "refusal", None):
            raise UnsupportedModelError(f"{type(module).__name__}: {refusal}")
        raise _unsupported(module, "does not take its mask from transformers' mask functions")
    context, partition = attention_mask.context, attention_mask.context.partition
    if position_bias is not None:
        raise _unsupported(module, "adds a position bias to its scores")
    if attention_mask.causal and not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise UnsupportedModelError(
            f"{type(module).__name__} has is_causal=False under a causal mask. The plain model then looks ahead or not "
            "by its attention kernel and by the batch's padding. Set is_causal=False on the model's config instead."
        )
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    dropout = 0.0 if context.probing else dropout
    scores = Scores(scale, softcap, dropout=dropout, deterministic=context.settings.deterministic)
    if cached:
        return attention_mask.attend(query, key, value, scores, s_aux), None
    if any((x.shape[0], x.shape[2]) != (1, len(partition.rows)) for x in (query, key, value)):
        raise _unsupported(module, "attends to other keys than its layer's tokens")

    q, k, v = (without_dummy_token(x.transpose(1, 2), len(partition.own)) for x in (query, key, value))
    expansion = read_expansion(expand_latents, key, value) if expand_latents else None
    options = {"sinks": s_aux, "kernel": context.settings.kernel, "kept": attention_mask.next_saved()}
    out = attend(q, k, v, attention_mask.plan, partition.group, scores, expansion=expansion, **options)
    return with_dummy_token(out)[None], None


@cache
def _read_by_plain_attention(forward: Callable[..., Any]) -> frozenset[str]:
    eager = inspect.unwrap(forward).__globals__.get("eager_attention_forward")
    return keywords_read([*PLAIN_ATTENTION, *filter(None, [eager])])


def _on_rows(module: nn.Module, mask: ShardedMask, options: tuple, *rows: Tensor) -> Tensor:
    """From q, k and v as `[tokens, heads, dim]` to the same."""
    return sharded_attention(module, *(x.transpose(0, 1)[None] for x in rows), mask, *options)[0].squeeze(0)


def _unsupported(module: nn.Module, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{type(module).__name__} {reason}, so it cannot be sharded. Load the model with another attention name."
    )
