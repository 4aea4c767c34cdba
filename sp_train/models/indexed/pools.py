"""An indexer scores *pools*: each path's tokens, so many at a time. A pool belongs to the token that completes it.

So the pools form a tree as the tokens do, and one that spans a fork exists once for each branch. Where the indexer
scores single tokens, a pool has one.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sp_train.batch.order import TokenOrder
from sp_train.kernels.indexed.scoring import Candidates
from sp_train.layout.mask import Mask
from sp_train.layout.ranges import Ranges
from sp_train.layout.rows import Rows


@dataclass(frozen=True)
class Pools:
    """The pools that are complete by the end of this forward, numbered in the order of their last tokens."""

    size: int
    lasts: Tensor  # the position of each one's last token
    own: Rows  # the tokens of those that this rank completes now, among the rows of a `Lookback`'s buffer
    counts: list[int]  # how many each rank completes now
    in_order: Rows  # from the ranks' new pools end to end to the order of their numbers
    candidates: Candidates  # for each of this rank's tokens, the pools on its path
    members: Rows  # [pools + 1, size], flattened: the positions in each pool, and then a row of -1
    tails: Rows  # [this rank's tokens, size - 1], flattened: the positions in each one's unfinished pool, or -1

    def tokens(self, chosen: Tensor, with_tail: bool) -> Tensor:
        """From `[this rank's tokens, any]` numbers of pools to the positions in them. -1 stays -1."""
        if self.size == 1:
            return chosen
        positions = self.members.on(chosen.device).view(-1, self.size)[chosen].flatten(1)
        tails = self.tails.on(chosen.device).view(len(chosen), self.size - 1)
        return torch.cat([positions, tails], 1) if with_tail else positions


def plan_pools(order: TokenOrder, size: int) -> Pools:
    forest, start, depths = order.forest, order.slots.start, order.paths.depths[: order.slots.stop]
    lasts = (depths % size == 0).nonzero().flatten()
    completing = [depths[own + start] % size == 0 for own in order.placement.owned]
    completed = [own[completes] for own, completes in zip(order.placement.owned, completing, strict=True)]
    last_rows = order.lookback(size - 1).own.index[completing[order.group.rank]]

    own = order.own + start
    in_tail = torch.arange(size - 1, 0, -1) <= (depths[own] % size)[:, None]
    members = forest.ending_at(torch.cat([lasts, torch.tensor([-1])]), size)
    return Pools(
        size=size,
        lasts=lasts,
        own=Rows((last_rows[:, None] + torch.arange(1 - size, 1)).flatten()),
        counts=[len(pools) for pools in completed],
        in_order=Rows(torch.cat(completed).argsort()),
        candidates=Candidates(Mask(tuple(term.among(lasts) for term in forest.paths(own).terms))),
        members=Rows(members.flatten().int()),
        tails=Rows(forest.ending_at(own, size - 1).masked_fill_(~in_tail, -1).flatten().int()),
    )


def key_spans(order: TokenOrder) -> Ranges:
    """For each of this rank's tokens, one range of positions that holds its whole path."""
    return Candidates(order.forest.paths(order.own + order.slots.start)).spans


def pools_by_document(order: TokenOrder, pools: Pools) -> Tensor:
    """`[documents, the most that any has]`: each document's pools in order, and then any."""
    terms = [term.among(pools.lasts) for term in reversed(order.forest.paths(order.forest.ends).terms)]
    lo, hi = torch.stack([term.lo for term in terms], 1), torch.stack([term.hi for term in terms], 1)
    numbers = Ranges(lo.flatten(), hi.flatten()).flatten().split((hi - lo).sum(1).tolist())
    return torch.nn.utils.rnn.pad_sequence(list(numbers), batch_first=True)
