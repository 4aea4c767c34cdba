"""A short causal convolution over sharded tokens. Each run of a rank's tokens fetches the few rows before it."""

from collections.abc import Callable

import torch
from torch import Tensor

from sp_train.comm.routing import route
from sp_train.layout.rows import Rows
from sp_train.models.mixers.order import TokenOrder


def convolve(
    kernel: Callable[[Tensor], Tensor], rows: Tensor, reach: int, order: TokenOrder, before: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Applies a causal `kernel`, which looks `reach` rows back, to this rank's `[tokens, channels]`.

    A document starts on zeros, or on its batch row's entry of `before`, `[batch, reach, channels]`. If that is given,
    the same is returned for the documents' ends, on every rank.
    """
    rank, device, borders = order.group.rank, rows.device, order.borders
    runs = [_runs(own, borders, with_ends=before is not None) for own in order.placement.owned]
    back = torch.arange(-reach, 0)
    # [runs, reach]: how far into its document each of the rows before a run lies. Below 0, it lies before it.
    depths = [(time - borders[document])[:, None] + back for _, time, document in runs]
    wanted = [(time[:, None] + back)[depth >= 0] for (_, time, _), depth in zip(runs, depths, strict=True)]
    fetched = route(rows, order.placement.owned, wanted, order.group)

    # Every run is laid out behind its own history, so one plain call of the kernel serves them all.
    (firsts, _, documents), depth = runs[rank], depths[rank]
    history = (firsts + reach * torch.arange(1, len(firsts) + 1))[:, None] + back
    index = torch.arange(len(rows))
    own = Rows(index + reach * torch.searchsorted(firsts, index, right=True))
    laid = rows.new_zeros(max(len(rows) + reach * len(firsts), 1), rows.shape[1])
    own.put(laid, rows)
    laid.index_copy_(0, history[depth >= 0].to(device, non_blocking=True), fetched)
    if before is None:
        return own.take(kernel(laid)), None

    entries = (order.rows[documents] * reach + reach)[:, None] + depth
    laid[history[depth < 0].to(device)] = before.flatten(0, 1)[entries[depth < 0].to(device)].to(laid.dtype)
    ends = laid[history[len(history) - len(order.rows) :].to(device)]
    return own.take(kernel(laid)), before.index_copy(0, order.rows.to(device), ends.to(before.dtype))


def _runs(own: Tensor, borders: Tensor, with_ends: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each unbroken run of one document among a rank's rows: its first row, that row's time, and the document."""
    firsts = ((own.diff(prepend=own[:1]) != 1) | torch.isin(own, borders)).nonzero().flatten()
    times = own[firsts]
    documents = torch.searchsorted(borders, times, right=True) - 1
    if not with_ends:
        return firsts, times, documents
    every = torch.arange(len(borders) - 1)  # an empty run behind each document, whose history is that document's end
    return (
        torch.cat([firsts, torch.full_like(every, len(own))]),
        torch.cat([times, borders[1:]]),
        torch.cat([documents, every]),
    )
