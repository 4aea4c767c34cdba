"""What key ranges cannot say: ALiBi and 4D masks, as a bias that kernels ask for one tile at a time."""

import torch
from torch import Tensor

from sp_train.batch.presharded import HeldPlan
from sp_train.comm.groups import Group
from sp_train.comm.transfers import start_all_to_all
from sp_train.operator.shards import ContiguousShards
from sp_train.strategies.blocks import PositionBias, precise


def alibi(
    slopes: Tensor, dtype: torch.dtype, q_shards: ContiguousShards, k_shards: ContiguousShards, held: HeldPlan
) -> PositionBias:
    """`-slope * distance`, measured from the bottom-right diagonal of the query's sample."""
    cu_q, cu_k = (torch.tensor(side.cu_seqlens, device="cpu") for side in (q_shards, k_shards))
    slopes = slopes.detach().to(precise(dtype)).expand(q_shards.batch, -1)

    def bias(queries: Tensor, keys: Tensor, heads: range) -> Tensor:
        queries, keys = held.queries.unpadded.flat_index[queries], held.keys.unpadded.flat_index[keys]
        diagonal = queries + (cu_k - cu_q)[torch.searchsorted(cu_q, queries, right=True)]
        distance = (diagonal.to(slopes.device)[:, None] - keys.to(slopes.device)).abs()
        return -slopes[queries // q_shards.total, heads.start : heads.stop].T[:, :, None] * distance

    return bias


def dense_mask(
    mask: Tensor, local_rows: bool, q_shards: ContiguousShards, held: HeldPlan, group: Group
) -> PositionBias:
    """Cuts tiles from a `[batch, heads, queries, all keys]` mask. Any of the first three sizes may be 1."""
    q_total, k_total = q_shards.total, mask.shape[3]
    if local_rows:
        mask, row_of = _rows_of_shard(mask.detach(), q_shards, held.plan.layout.head_degree, group)
    else:
        row_of = torch.arange(q_total, device="cpu") % max(mask.shape[2], 1)
    mask = mask.detach().expand(q_shards.batch, -1, -1, -1).transpose(0, 1)

    def bias(queries: Tensor, keys: Tensor, heads: range) -> Tensor:
        queries, keys = held.queries.unpadded.flat_index[queries][:, None], held.keys.unpadded.flat_index[keys]
        of_heads = mask if len(mask) == 1 else mask[heads.start : heads.stop]
        tile = of_heads[:, queries // q_total, row_of[queries % q_total], keys % k_total]
        if not tile.is_floating_point():
            return torch.where(tile.bool(), 0.0, -torch.inf)
        # The lowest finite value is the usual way to write "hidden", and would swallow the scores of a hidden row.
        return tile.masked_fill(tile == torch.finfo(tile.dtype).min, -torch.inf)

    return bias


def _rows_of_shard(mask: Tensor, shards: ContiguousShards, degree: int, group: Group) -> tuple[Tensor, Tensor]:
    """Ulysses hands a rank the queries of its peers, so it needs their rows too. Returns those, and each query's."""
    first = group.rank - group.rank % degree
    peers = range(first, first + degree)
    with torch.device("cpu"):
        columns = [shards.columns(peer) for peer in peers]
        row_of = torch.zeros(shards.total + 1, dtype=torch.int64)  # the last entry is for NOWHERE
        rows = torch.arange(sum(map(len, columns))).split(list(map(len, columns)))
    for index in (*range(degree), group.rank - first):  # this rank's come last, so that the joint rows are its own
        row_of[columns[index]] = rows[index]
    if degree == 1:
        return mask, row_of
    sent = mask.movedim(2, 0).to(mask.dtype if mask.is_floating_point() else torch.int8).repeat(degree, 1, 1, 1)
    gathered = start_all_to_all(sent, [mask.shape[2]] * degree, list(map(len, columns)), group, peers).wait()
    return gathered.movedim(0, 2), row_of
