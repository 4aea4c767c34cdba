"""Moves numbered rows from the ranks that hold them to the ranks that want them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sp_train.comm.collectives import all_to_all
from sp_train.comm.groups import Group
from sp_train.layout.rows import Rows


@dataclass(frozen=True)
class Routing:
    """Planned once on the host, and then called on any tensors with those rows. A call is differentiable."""

    sent: Rows
    split_sizes: tuple[list[int], list[int]] | None  # to send and to receive; None if no rank's rows have to move
    order: Rows  # of the received rows
    group: Group

    def __call__(self, rows: Tensor) -> Tensor:
        sent = self.sent.take(rows)
        return sent if self.split_sizes is None else self.order.take(all_to_all(sent, *self.split_sizes, self.group))


def plan_route(held: Sequence[Tensor], wanted: Sequence[Tensor], group: Group) -> Routing:
    """From each rank's rows numbered `held[rank]` to those numbered `wanted[rank]`, in that order.

    The numbers are host tensors that every rank knows, and each row has one holder. It takes one all-to-all at most.
    """
    numbers = torch.cat(list(held))
    holder = numbers.new_empty(int(numbers.max()) + 1 if len(numbers) else 0)
    index = torch.empty_like(holder)
    for rank, own in enumerate(held):
        holder[own], index[own] = rank, torch.arange(len(own))

    sources = [holder[numbers] for numbers in wanted]
    outgoing = [index[numbers[source == group.rank]] for numbers, source in zip(wanted, sources, strict=True)]
    mine = sources[group.rank]
    split_sizes = [len(part) for part in outgoing], mine.bincount(minlength=group.size).tolist()
    moves = any(bool((source != rank).any()) for rank, source in enumerate(sources))
    order = Rows(mine.argsort(stable=True).argsort())
    return Routing(Rows(torch.cat(outgoing)), split_sizes if moves else None, order, group)


def route(rows: Tensor, held: Sequence[Tensor], wanted: Sequence[Tensor], group: Group) -> Tensor:
    """`plan_route`, for rows that take that way once."""
    return plan_route(held, wanted, group)(rows)
