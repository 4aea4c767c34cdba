"""Reads samples and padding from the arguments of `attention`."""

from dataclasses import replace

import torch
from torch import Tensor

from sp_train.arguments import ArgumentError, CuSeqlens, read_cu_seqlens
from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group
from sp_train.operator.arguments import AttentionArguments
from sp_train.operator.shards import ContiguousShards


def with_samples(
    given: AttentionArguments, queries: ContiguousShards, keys: ContiguousShards
) -> tuple[ContiguousShards, ContiguousShards]:
    """Each batch row is one sample, or those that `cu_seqlens` marks."""

    def of_batch(name: str, value: CuSeqlens | None, side: ContiguousShards, what: str) -> tuple[int, ...]:
        row = read_cu_seqlens(name, value) or (0, side.total)
        if row[-1] != side.total:
            raise ArgumentError(
                f"{name} ends at {row[-1]}, but a batch row has {side.total} {what} on all ranks together. "
                "Pass the borders of the whole row, joint tokens included, and cu_seqlens_k where the keys' differ."
            )
        return (0, *(index * side.total + border for index in range(side.batch) for border in row[1:]))

    for_keys = ("cu_seqlens", given.cu_seqlens) if given.cu_seqlens_k is None else ("cu_seqlens_k", given.cu_seqlens_k)
    return (
        replace(queries, cu_seqlens=of_batch("cu_seqlens", given.cu_seqlens, queries, "queries")),
        replace(keys, cu_seqlens=of_batch(*for_keys, keys, "keys")),
    )


def with_padding(
    given: AttentionArguments, keep: Tensor, queries: ContiguousShards, keys: ContiguousShards, group: Group
) -> tuple[ContiguousShards, ContiguousShards]:
    """A 2D mask hides keys. In self-attention it marks the same queries as padding, and their output is zero."""
    tokens = given.k.shape[1]
    own, joint = keep, keep.new_ones(len(keep), keys.joint)
    if keep.shape[1] > tokens:
        joint, own = keep.split([keys.joint, tokens], 1) if keys.front else keep.split([tokens, keys.joint], 1)[::-1]
    if given.options.kv_sharded:
        columns = own[:, : keys.lengths[group.rank]].T.to(given.q.device, torch.int8)
        own = all_gather(columns, keys.lengths, group).T.cpu().bool()

    def padding(joint: Tensor) -> tuple[int, ...]:
        return padding_edges(torch.cat([joint.cpu(), own.cpu()] if keys.front else [own.cpu(), joint.cpu()], dim=1))

    if given.options.kv_sharded and given.cu_seqlens_k is None and queries.lengths == keys.lengths:
        of_queries = joint if queries.joint == keys.joint else keep.new_ones(len(keep), queries.joint)
        queries = replace(queries, padding=padding(of_queries))
    return queries, replace(keys, padding=padding(joint))


def padding_edges(keep: Tensor) -> tuple[int, ...]:
    """Where padding starts and ends, in turn."""
    ends = keep.new_ones(1)
    return tuple(keep.flatten().diff(prepend=ends, append=ends).nonzero().flatten().tolist())


def has_local_rows(mask: Tensor, rows: tuple[int, ...], queries: ContiguousShards, keys: ContiguousShards) -> bool:
    """Whether a 4D mask, of which each rank has so many `rows`, holds only the rank's own queries."""
    local = tuple(held + queries.joint for held in queries.held)
    if mask.shape[3] != keys.total or not (rows == local or set(rows) in ({1}, {queries.total})):
        raise ArgumentError(
            f"A 4D attention_mask needs all {keys.total} keys as columns. As rows it needs all {queries.total} "
            f"queries, each rank's own {list(local)}, or 1. Got {mask.shape[3]} columns, and {list(rows)} rows."
        )
    return rows == local
