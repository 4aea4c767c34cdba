"""One forward's tokens as a convolution, a recurrence or an indexer sees them. Each plan serves all layers."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sp_train.batch.lookback import Lookback, plan_lookback
from sp_train.batch.partition import Partition, with_dummy_token
from sp_train.batch.paths import Forest, Padding, Paths
from sp_train.comm.groups import Group
from sp_train.layout.placement import Placement
from sp_train.layout.rows import Rows

T = TypeVar("T")


@dataclass(frozen=True)
class TokenOrder:
    """The tokens that are run, with the padding put back that the plain model's state would run through."""

    paths: Paths
    forest: Forest
    slots: range  # of the forest: all, or those of one chunk of a prompt
    placement: Placement  # each rank's tokens, and then its share of the padding, counted from the first of `slots`
    tokens: int  # how many of this rank's rows are real
    group: Group
    in_prompt: bool  # whether a later chunk, or decoding, goes on from this forward
    _plans: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, partition: Partition, padding: Padding, prompt: Paths | None = None, done: int = 0) -> "TokenOrder":
        """If `partition` is a chunk of a `prompt`, `done` of its positions have run before."""
        orders = vars(partition).setdefault("token_orders", {})
        if (padding, done) not in orders:
            orders[padding, done] = cls._plan(partition, padding, prompt, done)
        return orders[padding, done]

    @classmethod
    def _plan(cls, partition: Partition, padding: Padding, prompt: Paths | None, done: int) -> "TokenOrder":
        paths, end = prompt or Paths.of(partition), done + sum(partition.placement.counts)
        forest = paths.forest(padding)
        slots = range(forest.slots_before(done), forest.slots_before(end))
        real = forest.slot[done:end] - slots.start
        padded = torch.ones(len(slots), dtype=torch.bool).index_fill_(0, real, False).nonzero().flatten()
        shares = zip(partition.placement.owned, padded.tensor_split(partition.group.size), strict=True)
        placement = Placement(tuple(torch.cat([real[own], share]) for own, share in shares))
        return cls(paths, forest, slots, placement, len(partition.own), partition.group, prompt is not None)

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
        """From the order of the slots to the ranks' rows end to end."""
        return Rows(torch.cat(self.placement.owned))

    @cached_property
    def by_slot(self) -> Rows:
        return Rows(self.by_rank.index.argsort())

    def planned(self, plan: Callable[..., T], *arguments: Hashable) -> T:
        """`plan(self, *arguments)`, which only the first layer to ask for it waits for."""
        if (key := (plan, arguments)) not in self._plans:
            self._plans[key] = plan(self, *arguments)
        return self._plans[key]

    def lookback(self, reach: int) -> Lookback:
        return self.planned(_lookback, reach)


def _lookback(order: TokenOrder, reach: int) -> Lookback:
    return plan_lookback(order.forest, order.slots, order.placement, order.group, reach, order.in_prompt)
