"""What key ranges cannot say: ALiBi and 4D masks, as a bias that kernels ask for one tile at a time."""

import torch
from torch import Tensor

from sp_train.comm.groups import Group
from sp_train.comm.transfers import start_all_to_all
from sp_train.operator.geometry import JOINT, Geometry, Prepared
from sp_train.strategies.blocks import PositionBias, precise


def alibi(slopes: Tensor, dtype: torch.dtype, geometry: Geometry, prepared: Prepared) -> PositionBias:
    """`-slope * distance`, measured from the bottom-right diagonal of the query's sample."""
    q_borders, k_borders = (torch.tensor(side.borders, device="cpu") for side in (geometry.queries, geometry.keys))
    slopes = slopes.detach().to(precise(dtype)).expand(geometry.batch, -1)

    def bias(queries: Tensor, keys: Tensor, heads: range) -> Tensor:
        queries, keys = prepared.queries.source[queries], prepared.keys.source[keys]
        diagonal = queries + (k_borders - q_borders)[torch.searchsorted(q_borders, queries, right=True)]
        distance = (diagonal.to(slopes.device)[:, None] - keys.to(slopes.device)).abs()
        return -slopes[queries // geometry.queries.total, heads.start : heads.stop].T[:, :, None] * distance

    return bias


def dense_mask(mask: Tensor, local_rows: bool, geometry: Geometry, prepared: Prepared, group: Group) -> PositionBias:
    """Cuts tiles from a `[batch, heads, queries, all keys]` mask. Any of the first three sizes may be 1."""
    q_total, k_total = geometry.queries.total, geometry.keys.total
    if local_rows:
        mask, row_of = _rows_of_shard(mask.detach(), geometry, prepared.plan.layout.head_degree, group)
    else:
        row_of = torch.arange(q_total, device="cpu") % max(mask.shape[2], 1)
    mask = mask.detach().expand(geometry.batch, -1, -1, -1).transpose(0, 1)

    def bias(queries: Tensor, keys: Tensor, heads: range) -> Tensor:
        queries, keys = prepared.queries.source[queries][:, None], prepared.keys.source[keys]
        of_heads = mask if len(mask) == 1 else mask[heads.start : heads.stop]
        tile = of_heads[:, queries // q_total, row_of[queries % q_total], keys % k_total]
        if not tile.is_floating_point():
            return torch.where(tile.bool(), 0.0, -torch.inf)
        # The lowest finite value is the usual way to write "hidden", and would swallow the scores of a hidden row.
        return tile.masked_fill(tile == torch.finfo(tile.dtype).min, -torch.inf)

    return bias


def _rows_of_shard(mask: Tensor, geometry: Geometry, degree: int, group: Group) -> tuple[Tensor, Tensor]:
    """Ulysses hands a rank the queries of its peers, so it needs their rows too. Returns those, and where each is."""
    rank, tokens = geometry.rank, geometry.queries
    with torch.device("cpu"):
        owner, column = tokens.columns(rank)
    if degree == 1:
        return mask, column
    peers = range(rank - rank % degree, rank - rank % degree + degree)
    counts = [held + tokens.joint if peer in peers else 0 for peer, held in enumerate(tokens.held)]
    rows = mask.movedim(2, 0).to(mask.dtype if mask.is_floating_point() else torch.int8).repeat(degree, 1, 1, 1)
    gathered = start_all_to_all(rows, [counts[rank]] * degree, [counts[peer] for peer in peers], group, peers).wait()
    starts = torch.tensor([0, *counts], device="cpu").cumsum(0)
    return gathered.movedim(0, 2), starts[owner.masked_fill(owner == JOINT, rank)] + column
