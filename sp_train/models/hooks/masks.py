"""Turns a model's own mask function into key ranges, and those into a plan."""

from typing import Any

import torch
from torch import Tensor

from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.layout.plan import make_plan
from sp_train.layout.ranges import Ranges, search
from sp_train.models.context import (
    Decoding,
    LocalEmbedding,
    MaskFunction,
    Prefill,
    ShardedMask,
    WholeEmbedding,
    active_context,
)
from sp_train.models.media.masks import pairs_to_check, plan_for_joined_media
from sp_train.profiling import stage

NOT_PARALLELIZED = (
    'This model has an "sp_" attention name, but was not parallelized. Call sp_train.parallelize(model) after loading '
    "it, or hand it to a Trainer after sp_train.enable()."
)


@torch.compiler.disable
def sharded_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: MaskFunction,
    attention_mask: Any = None,
    kv_offset: int = 0,
    device: torch.device | str = "cpu",
    **_: Any,
) -> ShardedMask:
    """What `AttentionMaskInterface` calls for the `sp_` names."""
    if isinstance(attention_mask, ShardedMask):  # a wrapper model has made it already
        return attention_mask
    context = active_context()
    if context is None:
        raise SequenceParallelError(NOT_PARALLELIZED)
    mode, partition = context.mode, context.partition
    if isinstance(mode, Decoding):
        return mode.make_mask(context, mask_function, kv_offset, torch.device(device))
    expected = (1, len(partition.rows)) if isinstance(context.embedding, LocalEmbedding) else partition.unpadded.shape
    if (batch_size, q_length) != expected or kv_length != q_length:
        raise UnsupportedModelError(
            f"The model asks for a mask of {q_length} queries and {kv_length} keys, for {expected[1]} tokens. "
            "Cross-attention and tokens that the model inserts cannot be sharded. Load it with another attention name."
        )
    if (patch := context.sharding.changes.of_backbone) and isinstance(context.embedding, WholeEmbedding):
        real = partition.unpadded.real
        if not torch.equal(real | True if attention_mask is None else attention_mask.bool().cpu(), real):
            raise UnsupportedModelError(
                f"With {patch.description}, the attention_mask changes after the tokens have been placed. Change it "
                "in a pre-hook on the backbone, or in the forward of the whole model."
            )
    with stage("plan"):
        if isinstance(mode, Prefill):
            return mode.make_mask(context, mask_function, kv_offset, torch.device(device))
        try:
            ranges = read_ranges(mask_function, partition.unpadded, torch.device(device))
            mask = partition.mask(ranges)
        except UnsupportedModelError as error:  # models also make masks that no layer uses, such as a window of 0
            if plan := plan_for_joined_media(mask_function, partition, torch.device(device)):
                return ShardedMask(context, plan)
            return ShardedMask(context, None, refusal=str(error))
        placement, group = partition.placement, partition.group
        made = ShardedMask(context, make_plan(mask, placement, placement, partition.layout, group.rank, group.nodes))
        own = torch.arange(len(partition.unpadded))
        made.causal = bool((ranges.hi == own + 1).all() and (ranges.lo < own).any())
        return made


def read_ranges(mask_function: MaskFunction, unpadded: UnpaddedBatch, device: torch.device) -> Ranges:
    """The mask over the real tokens. It is evaluated on the whole batch's indices, and no document sees another."""
    flat_index = unpadded.flat_index.to(device)
    row, column, head = flat_index // unpadded.shape[1], flat_index % unpadded.shape[1], flat_index.new_zeros(())
    cu_seqlens = unpadded.attention_cu_seqlens
    lengths = cu_seqlens.diff()
    start, end = (edge.repeat_interleave(lengths).to(device) for edge in (cu_seqlens[:-1], cu_seqlens[1:]))

    def sees(keys: Tensor, queries: Tensor | slice = slice(None)) -> Tensor:
        return mask_function(row[queries], head, column[queries], column[keys]).expand(keys.shape)

    own = torch.arange(len(unpadded), device=device)
    lo, hi = search(sees, own, start, end)

    if len(unpadded):
        queries, keys = pairs_to_check(start, end)
        wrong = sees(keys, queries) != ((lo[queries] <= keys) & (keys < hi[queries]))
        if wrong.any():
            raise UnsupportedModelError(
                f"The model's mask does not show token {int(column[queries[wrong][0]])} one unbroken range of keys "
                "around itself, so it cannot be sharded. Load the model with another attention name."
            )
    return Ranges(lo.cpu(), hi.cpu())
