"""Moves numbered rows from the ranks that hold them to the ranks that want them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sp_train.comm.collectives import all_to_all
from sp_train.comm.groups import Group
from sp_train.layout.rows import Rows


def route(rows: Tensor, held: Sequence[Tensor], wanted: Sequence[Tensor], group: Group) -> Tensor:
    """The rows numbered `wanted[rank]`, in that order, given that each rank's `rows` are those numbered `held[rank]`.

    The numbers are host tensors that every rank knows, and each row has one holder. It is differentiable, and makes
    one all-to-all, or none if no row has to move.
    """
    numbers = torch.cat(list(held))
    holder = numbers.new_empty(int(numbers.max()) + 1 if len(numbers) else 0)
    slot = torch.empty_like(holder)
    for rank, own in enumerate(held):
        holder[own], slot[own] = rank, torch.arange(len(own))

    sources = [holder[numbers] for numbers in wanted]
    outgoing = [slot[numbers[source == group.rank]] for numbers, source in zip(wanted, sources, strict=True)]
    sent = Rows(torch.cat(outgoing)).take(rows)
    if all(bool((source == rank).all()) for rank, source in enumerate(sources)):
        return sent
    mine = sources[group.rank]
    received = all_to_all(sent, [len(part) for part in outgoing], mine.bincount(minlength=group.size).tolist(), group)
    return Rows(mine.argsort(stable=True).argsort()).take(received)
