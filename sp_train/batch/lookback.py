"""For a layer that reads a few tokens back, such as a short convolution: each rank fetches the rows that it lacks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sp_train.batch.paths import Forest
from sp_train.comm.groups import Group
from sp_train.comm.routing import Routing, plan_route
from sp_train.layout.placement import Placement
from sp_train.layout.rows import Rows


@dataclass(frozen=True)
class Lookback:
    """Lays each run of a rank's tokens out behind the rows before it on its path, all in one buffer.

    One plain call of a causal kernel then serves every run. A document starts on zeros. In a prompt, the few rows that
    a later chunk or a generated token will read are *kept*, on every rank.
    """

    rows: int  # of the buffer
    own: Rows  # where this rank's tokens go
    fetch: Routing
    fetched: Rows  # where the rows go that come from this forward
    earlier: Rows  # where the rows go that an earlier chunk has kept
    earlier_sources: Rows  # among what that chunk has kept
    kept: Rows  # the rows of the buffer to keep
    ends: Rows  # after the last chunk: each document's last rows, among a row of zeros and the kept ones

    def lay_out(self, inputs: Tensor, kept: Tensor | None = None) -> Tensor:
        """The buffer, from this rank's `[tokens, channels]`."""
        buffer = inputs.new_zeros(self.rows, inputs.shape[1])
        self.own.put(buffer, inputs)
        buffer.index_copy_(0, self.fetched.on(buffer.device), self.fetch(inputs))
        if kept is not None:
            self.earlier.put(buffer, self.earlier_sources.take(kept))
        return buffer

    def at_ends(self, kept: Tensor, documents: int) -> Tensor:
        """`[documents, reach, channels]`: the last rows of each document."""
        rows = self.ends.take(torch.nn.functional.pad(kept, (0, 0, 1, 0)))
        return rows.view(documents, len(rows) // documents, rows.shape[1])


def plan_lookback(
    forest: Forest, slots: range, placement: Placement, group: Group, reach: int, keeps: bool
) -> Lookback:
    """For a layer that looks `reach` rows back. `placement` counts from the first of this forward's `slots`."""
    nothing = torch.empty(0, dtype=torch.int64)
    kept_before, kept = (_read_later(forest, done, reach) if keeps else nothing for done in (slots.start, slots.stop))
    runs = [_runs(forest, own + slots.start, reach) for own in placement.owned]
    sources = [torch.cat([history.flatten(), kept]) for _, history in runs]

    firsts, source = runs[group.rank][0], sources[group.rank]
    index = torch.arange(placement.counts[group.rank])
    history_rows = (firsts + reach * torch.arange(len(firsts)))[:, None] + torch.arange(reach)
    kept_rows = len(index) + history_rows.numel() + torch.arange(len(kept))
    targets = torch.cat([history_rows.flatten(), kept_rows])
    earlier = (source >= 0) & (source < slots.start)
    return Lookback(
        rows=max(len(index) + len(targets), 1),
        own=Rows(index + reach * torch.searchsorted(firsts, index, right=True)),
        fetch=plan_route(placement.owned, [slot[slot >= slots.start] - slots.start for slot in sources], group),
        fetched=Rows(targets[source >= slots.start]),
        earlier=Rows(targets[earlier]),
        earlier_sources=Rows(torch.searchsorted(kept_before, source[earlier])),
        kept=Rows(kept_rows),
        ends=Rows(torch.searchsorted(kept, forest.ending_at(forest.ends, reach).flatten(), right=True)),
    )


def _runs(forest: Forest, own: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """For each run of a rank's rows that follow one path: its first row, and the `reach` slots before that one."""
    parents = forest.parent[own]
    firsts = (parents != torch.cat([torch.tensor([-2]), own])[:-1]).nonzero().flatten()
    return firsts, forest.ending_at(parents[firsts], reach)


def _read_later(forest: Forest, done: int, reach: int) -> Tensor:
    slots = forest.ending_at(forest.tips(done), reach).unique()
    return slots[slots >= 0]
