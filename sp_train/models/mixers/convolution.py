"""A short causal convolution over sharded tokens. Each run of a rank's tokens fetches the few rows before it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sp_train.comm.groups import Group
from sp_train.comm.routing import Routing, plan_route
from sp_train.layout.placement import Placement
from sp_train.layout.rows import Rows


@dataclass(frozen=True)
class ConvolutionPlan:
    """Lays every run out behind its own history, in one buffer, so that one plain call of the kernel serves all."""

    rows: int  # of the buffer
    own: Rows  # where this rank's tokens go
    fetch: Routing
    fetched: Rows  # where the history goes that lies within a document
    earlier: Rows  # where the history goes that lies before a document
    earlier_sources: Rows  # its rows among `[documents * reach]`
    ends: Rows  # each document's last `reach` inputs, if they were asked for

    def convolve(
        self, kernel: Callable[[Tensor], Tensor], inputs: Tensor, before: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Applies a causal `kernel` to this rank's `[tokens, channels]`.

        A document starts on zeros, or on its entry of `before`, `[documents, reach, channels]`. If that is given, the
        same is returned for the documents' ends, on every rank.
        """
        buffer = inputs.new_zeros(self.rows, inputs.shape[1])
        self.own.put(buffer, inputs)
        buffer.index_copy_(0, self.fetched.on(buffer.device), self.fetch(inputs))
        if before is None:
            return self.own.take(kernel(buffer)), None
        self.earlier.put(buffer, self.earlier_sources.take(before.flatten(0, 1)))
        return self.own.take(kernel(buffer)), self.ends.take(buffer).view(before.shape)


def plan_convolution(
    placement: Placement, cu_seqlens: Tensor, group: Group, reach: int, with_ends: bool
) -> ConvolutionPlan:
    """For a kernel that looks `reach` rows back."""
    runs = [_runs(own, cu_seqlens, with_ends) for own in placement.owned]
    back = torch.arange(-reach, 0)
    # [runs, reach]: how far into its document each of the rows before a run lies. Below 0, it lies before it.
    depths = [(starts - cu_seqlens[documents])[:, None] + back for _, starts, documents in runs]
    wanted = [(starts[:, None] + back)[depth >= 0] for (_, starts, _), depth in zip(runs, depths, strict=True)]

    (firsts, _, documents), depth = runs[group.rank], depths[group.rank]
    history = (firsts + reach * torch.arange(1, len(firsts) + 1))[:, None] + back
    index = torch.arange(placement.counts[group.rank])
    return ConvolutionPlan(
        rows=max(len(index) + reach * len(firsts), 1),
        own=Rows(index + reach * torch.searchsorted(firsts, index, right=True)),
        fetch=plan_route(placement.owned, wanted, group),
        fetched=Rows(history[depth >= 0]),
        earlier=Rows(history[depth < 0]),
        earlier_sources=Rows((((documents + 1) * reach)[:, None] + depth)[depth < 0]),
        ends=Rows(history[firsts == len(index)].flatten()),
    )


def _runs(own: Tensor, cu_seqlens: Tensor, with_ends: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each unbroken run of one document among a rank's rows: its first row, that row's position, the document."""
    firsts = ((own.diff(prepend=own[:1]) != 1) | torch.isin(own, cu_seqlens)).nonzero().flatten()
    starts = own[firsts]
    documents = torch.searchsorted(cu_seqlens, starts, right=True) - 1
    if not with_ends:
        return firsts, starts, documents
    every = torch.arange(len(cu_seqlens) - 1)  # an empty run behind each document, whose history is its end
    return (
        torch.cat([firsts, torch.full_like(every, len(own))]),
        torch.cat([starts, cu_seqlens[1:]]),
        torch.cat([documents, every]),
    )
