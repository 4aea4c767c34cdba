"""The tokens as a convolution or a recurrence sees them. All that is planned here serves every layer of a forward."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from sp_train.batch.partition import Partition, with_dummy_token
from sp_train.comm.groups import Group
from sp_train.layout.placement import Placement
from sp_train.layout.rows import Rows
from sp_train.models.mixers.convolution import ConvolutionPlan, plan_convolution
from sp_train.models.mixers.packing import Buckets, bucket_documents


@dataclass(frozen=True)
class TokenOrder:
    """The real tokens, with the padding *inside* documents put back: a plain model's state runs on through it."""

    placement: Placement  # each rank's tokens, and then its share of that padding
    tokens: int  # how many of this rank's rows are real
    cu_seqlens: Tensor
    rows: Rows  # the batch row of each document
    ends: Tensor  # the column after each document's last
    group: Group
    _convolutions: dict[tuple[int, bool], ConvolutionPlan] = field(default_factory=dict)

    @classmethod
    def of(cls, partition: Partition, starts: Tensor | None = None) -> "TokenOrder":
        """`starts` has for each batch row the column from which its padding counts, or -1 for none before a token."""
        orders = vars(partition).setdefault("token_orders", {})
        key = None if starts is None else tuple(starts.tolist())
        if key not in orders:
            orders[key] = cls._plan(partition, starts)
        return orders[key]

    @classmethod
    def _plan(cls, partition: Partition, starts: Tensor | None) -> "TokenOrder":
        unpadded, width = partition.unpadded, partition.unpadded.shape[1]
        firsts = unpadded.flat_index[unpadded.cu_seqlens[:-1]]
        lasts = unpadded.flat_index[unpadded.cu_seqlens[1:] - 1]
        rows = firsts // width
        if starts is not None:
            opens_row = rows != nn.functional.pad(rows, (1, 0), value=-1)[:-1]
            firsts = torch.where(opens_row & (starts[rows] >= 0), rows * width + starts[rows], firsts)
        cu_seqlens = nn.functional.pad((lasts + 1 - firsts).cumsum(0), (1, 0))
        positions = unpadded.flat_index + unpadded.per_token(cu_seqlens[:-1] - firsts)
        padding = torch.ones(int(cu_seqlens[-1]), dtype=torch.bool).index_fill_(0, positions, False).nonzero().flatten()
        shares = zip(partition.placement.owned, padding.tensor_split(partition.group.size), strict=True)
        placement = Placement(tuple(torch.cat([positions[own], share]) for own, share in shares))
        return cls(placement, len(partition.own), cu_seqlens, Rows(rows), lasts % width + 1, partition.group)

    @property
    def own(self) -> Tensor:
        return self.placement.owned[self.group.rank]

    def with_padding(self, states: Tensor) -> Tensor:
        """From a layer's `[1, this rank's tokens, width]` to a mixer's, with zeros for its share of the padding."""
        rows = states[0, : self.tokens]
        if padding := len(self.own) - self.tokens:
            rows = nn.functional.pad(rows, (0, 0, 0, padding))
        return with_dummy_token(rows)[None]

    def without_padding(self, states: Tensor) -> Tensor:
        return with_dummy_token(states[0, : self.tokens])[None]

    def padding_mask(self, device: torch.device) -> Tensor | None:
        """`[1, this rank's rows]`, or None if all are real."""
        return None if len(self.own) == self.tokens else torch.arange(len(self.own), device=device)[None] < self.tokens

    @cached_property
    def by_rank(self) -> Rows:
        """From the documents end to end to the ranks' rows end to end."""
        return Rows(torch.cat(self.placement.owned))

    @cached_property
    def by_position(self) -> Rows:
        return Rows(self.by_rank.index.argsort())

    @cached_property
    def borders(self) -> Rows:
        """`cu_seqlens`, to be copied to the device once."""
        return Rows(self.cu_seqlens)

    @cached_property
    def documents(self) -> Rows:
        """Each position's document."""
        return Rows(torch.repeat_interleave(self.cu_seqlens.diff()))

    @cached_property
    def buckets(self) -> Buckets:
        return bucket_documents(self.cu_seqlens)

    def convolution(self, reach: int, with_ends: bool) -> ConvolutionPlan:
        if (key := (reach, with_ends)) not in self._convolutions:
            self._convolutions[key] = plan_convolution(self.placement, self.cu_seqlens, self.group, reach, with_ends)
        return self._convolutions[key]
