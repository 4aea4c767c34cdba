"""The tokens as a convolution or a recurrence sees them, and how a call reaches such a layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.partition import Partition, with_dummy_token
from sp_train.comm.groups import Group
from sp_train.layout.placement import Placement
from sp_train.layout.rows import Rows
from sp_train.models.context import ForwardContext, ShardedMask
from sp_train.models.rebinding import replace_forward


@dataclass(frozen=True)
class TokenOrder:
    """The stream, with the padding *inside* documents put back: a plain model's state runs on through it, on zeros."""

    placement: Placement  # each rank's tokens, and then its share of that padding
    borders: Tensor
    rows: Tensor  # the batch row of each document
    batch: int
    group: Group

    @classmethod
    def of(cls, partition: Partition) -> "TokenOrder":
        if "timeline" not in vars(partition):  # once for all layers, and for their recomputation
            unpadded = partition.unpadded
            firsts, lasts = (
                unpadded.flat_index[unpadded.cu_seqlens[:-1]],
                unpadded.flat_index[unpadded.cu_seqlens[1:] - 1],
            )
            borders = nn.functional.pad((lasts + 1 - firsts).cumsum(0), (1, 0))
            times = unpadded.flat_index + unpadded.per_token(borders[:-1] - firsts)
            gaps = torch.ones(int(borders[-1]), dtype=torch.bool).index_fill_(0, times, False).nonzero().flatten()
            shares = zip(partition.placement.owned, gaps.tensor_split(partition.group.size), strict=True)
            placement = Placement(tuple(torch.cat([times[own], share]) for own, share in shares))
            vars(partition)["timeline"] = cls(
                placement, borders, firsts // unpadded.shape[1], unpadded.shape[0], partition.group
            )
        return vars(partition)["timeline"]

    @property
    def own(self) -> Tensor:
        return self.placement.owned[self.group.rank]

    @cached_property
    def by_rank(self) -> Rows:
        """From the order of time to the ranks' rows end to end."""
        return Rows(torch.cat(self.placement.owned))

    @cached_property
    def by_time(self) -> Rows:
        return Rows(self.by_rank.index.argsort())


# (module, the call, its timeline, [1, this rank's rows or a filler, width], the other arguments) -> as the module
Mix = Callable[..., Any]


def wrap_mixer(module: nn.Module, mix: Mix) -> None:
    """Makes `mix` the module's forward. It is handed no mask, and zeros for padding."""

    def run(module: nn.Module, context: ForwardContext, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        order, count = TokenOrder.of(context.partition), len(context.partition.own)
        rows = hidden_states[0, :count]
        if gaps := len(order.own) - count:
            rows = nn.functional.pad(rows, (0, 0, 0, gaps))
        args, kwargs = tuple(map(_unmasked, args)), {name: _unmasked(value) for name, value in kwargs.items()}
        mixed = mix(module, context, order, with_dummy_token(rows)[None], *args, **kwargs)
        return with_dummy_token(mixed[0, :count])[None]

    replace_forward(module, run)


def _unmasked(value: Any) -> Any:
    return None if isinstance(value, ShardedMask) else value
