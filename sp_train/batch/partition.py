"""Which rank runs which of a batch's tokens, and the ways into and out of this rank's part."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sp_train.batch.prefixes import PrefixTree
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group
from sp_train.layout.mask import Mask
from sp_train.layout.placement import Layout, Placement
from sp_train.layout.ranges import Ranges, banded
from sp_train.layout.rows import Rows

Masks = list[tuple[Mask | Ranges, float]]  # each with its share of the layers


class Assembly:
    """Gathers numbered rows from all ranks into their places in a `[batch, tokens]` of zeros."""

    def __init__(self, held: Sequence[Tensor], wanted: Tensor, places: Tensor, shape: tuple[int, int]) -> None:
        """Rank `r` has the rows numbered `held[r]`. The row numbered `wanted[i]` goes to the flat index `places[i]`."""
        numbers, arrival = torch.cat(list(held)).sort()
        # In the order of arrival, so that no row is copied on the way unless it is wanted twice.
        sources, order = arrival[torch.searchsorted(numbers, wanted)].sort(stable=True)
        self._counts, self._shape = [len(own) for own in held], shape
        self._sources, self._places = Rows(sources), Rows(places[order])

    def __call__(self, local: Tensor, group: Group) -> Tensor:
        rows = self._sources.take(all_gather(local[: self._counts[group.rank]], self._counts, group))
        return self._places.spread(rows, self._shape[0] * self._shape[1]).unflatten(0, self._shape)


@dataclass(frozen=True)
class Partition:
    """A *position* numbers the tokens that are run: all real ones, or with a `tree`, each shared one once.

    A rank with no tokens runs one dummy token, since models cannot run on none. No result depends on it.
    """

    unpadded: UnpaddedBatch
    layout: Layout
    placement: Placement
    group: Group
    tree: PrefixTree | None = None

    @classmethod
    def undivided(cls, batch: int, tokens: int) -> "Partition":
        """Every rank runs all of these few tokens."""
        every = torch.arange(batch * tokens)
        unpadded = UnpaddedBatch((batch, tokens), every, torch.arange(batch + 1) * tokens)
        return cls(unpadded, Layout(1, 1), Placement((every,)), Group())

    @property
    def own(self) -> Tensor:
        """The positions of this rank's tokens."""
        return self.placement.owned[self.group.rank]

    @cached_property
    def flat_index(self) -> Tensor:
        """Of each position's token, in the flattened `[batch, tokens]`."""
        return self.unpadded.flat_index[self.tree.token] if self.tree else self.unpadded.flat_index

    @cached_property
    def positions(self) -> Tensor:
        """Of each real token."""
        return self.tree.position if self.tree else torch.arange(len(self.unpadded))

    @cached_property
    def rows(self) -> Rows:
        """The flat indices of this rank's tokens, or of its dummy token."""
        return Rows(self.flat_index[self.own] if len(self.own) else torch.zeros(1, dtype=torch.int64))

    @cached_property
    def own_columns(self) -> Rows:
        """Of this rank's rows, as a model would count them by itself."""
        return Rows(self.take(self.unpadded.default_positions())[0])

    @cached_property
    def in_order(self) -> Rows:
        """From the ranks' rows end to end to the order of their positions."""
        return Rows(torch.cat(self.placement.owned).argsort())

    def copies(self) -> Tensor:
        """For each of this rank's rows, how many of the batch's tokens it stands for. The dummy token has 0."""
        return self.positions.bincount()[self.own] if len(self.own) else torch.zeros(1, dtype=torch.int64)

    def mask(self, ranges: Ranges) -> Mask | Ranges:
        """From a mask over the real tokens to the same over the positions."""
        if self.tree is None:
            return ranges
        self.tree.check(ranges)
        return self.tree.mask(ranges)

    def take(self, whole: Tensor, dim: int = 0) -> Tensor:
        """This rank's `[1, tokens]` of the `[batch or 1, tokens]` that stand at `dim`."""
        whole = whole.movedim((dim, dim + 1), (0, 1))
        flat = whole.expand(*self.unpadded.shape, *whole.shape[2:]).flatten(0, 1)
        # A copy, because a view would keep the whole tensor alive.
        return flat.index_select(0, self.rows.on(flat.device))[None].movedim((0, 1), (dim, dim + 1))

    def gather(self, local: Tensor) -> Tensor:
        """From every rank's `[tokens, ...]` to `[batch, tokens, ...]`, with zeros for padding."""
        return self._whole(local, self.group)

    def gather_last(self, local: Tensor, columns: int) -> Tensor:
        """`gather(local)[:, -columns:]`, for which only those rows travel."""
        batch, tokens = self.unpadded.shape
        columns = min(columns, tokens)
        row, column = self.unpadded.flat_index // tokens, self.unpadded.flat_index % tokens - (tokens - columns)
        wanted, places = self.positions[column >= 0], (row * columns + column)[column >= 0]
        sent = [torch.isin(own, wanted).nonzero().flatten() for own in self.placement.owned]
        held = [own[index] for own, index in zip(self.placement.owned, sent, strict=True)]
        return Assembly(held, wanted, places, (batch, columns))(Rows(sent[self.group.rank]).take(local), self.group)

    @cached_property
    def _whole(self) -> Assembly:
        return Assembly(self.placement.owned, self.positions, self.unpadded.flat_index, self.unpadded.shape)


def expected_masks(unpadded: UnpaddedBatch, config: object, tree: PrefixTree | None = None) -> Masks:
    """The masks that a text model's configuration suggests.

    They only steer the balance: tokens are placed before the model describes its masks, and those are what is computed.
    """
    window = getattr(config, "sliding_window", None)
    kinds = [kind for kind in getattr(config, "layer_types", None) or () if kind != "linear_attention"]
    sliding = 0.0
    if window:
        sliding = kinds.count("sliding_attention") / len(kinds) if kinds else 1.0
    cu_seqlens, masks = unpadded.attention_cu_seqlens, Masks()
    for left, share in ((None, 1 - sliding), ((window or 1) - 1, sliding)):
        if share:
            ranges = banded(cu_seqlens, cu_seqlens, left, 0)
            masks.append((tree.mask(ranges) if tree else ranges, share))
    return masks


def work_of(masks: Masks) -> Tensor:
    """How many keys each token attends to, in the mean over the layers."""
    return torch.stack([mask.work.double() * share for mask, share in masks]).sum(0)


def without_dummy_token(states: Tensor, tokens: int) -> Tensor:
    """`states[0, :tokens]`. Indexing would copy the whole gradient in backward, even where it takes everything."""
    return states.squeeze(0) if states.shape[1] == tokens else states[0, :tokens]


def with_dummy_token(rows: Tensor) -> Tensor:
    """At least one row. The result still depends on `rows`, so that this rank takes part in their backward."""
    return rows if len(rows) else torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
