"""How one batch's stream is spread over the group, and the ways in and out of this rank's part."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group
from sp_train.layout.cost import ACCELERATOR, CPU, Estimate, Workload, rank_layouts
from sp_train.layout.placement import Layout, Placement, place
from sp_train.layout.ranges import Ranges, banded
from sp_train.layout.rows import Rows
from sp_train.settings import Settings


@dataclass(frozen=True)
class Partition:
    """A rank with no tokens is given one *filler*, since models cannot run on none. No result depends on it."""

    unpadded: UnpaddedBatch
    layout: Layout
    placement: Placement
    group: Group

    @property
    def own(self) -> Tensor:
        """The stream positions of this rank's tokens."""
        return self.placement.owned[self.group.rank]

    @cached_property
    def rows(self) -> Rows:
        """The slots of this rank's tokens, or of its filler."""
        return Rows(self.unpadded.flat_index[self.own] if len(self.own) else torch.zeros(1, dtype=torch.int64))

    def take(self, whole: Tensor, dim: int = 0) -> Tensor:
        """This rank's `[1, tokens]` of the `[batch or 1, tokens]` that stand at `dim`."""
        whole = whole.movedim((dim, dim + 1), (0, 1))
        flat = whole.expand(*self.unpadded.shape, *whole.shape[2:]).flatten(0, 1)
        # A copy, because a view would keep the whole tensor alive.
        return flat.index_select(0, self.rows.on(flat.device))[None].movedim((0, 1), (dim, dim + 1))

    def gather(self, local: Tensor) -> Tensor:
        """From every rank's `[tokens, ...]` to `[batch, tokens, ...]`, with zeros for padding."""
        return self.collect(local, self.placement)

    def gather_last(self, local: Tensor, columns: int) -> Tensor:
        """`gather(local)[:, -columns:]`, for which only those rows travel."""
        unpadded, (batch, tokens) = self.unpadded, self.unpadded.shape
        columns = min(columns, tokens)
        flat_index = [unpadded.flat_index[own] for own in self.placement.owned]
        wanted = [(own % tokens >= tokens - columns).nonzero().flatten() for own in flat_index]
        rows = all_gather(Rows(wanted[self.group.rank]).take(local), list(map(len, wanted)), self.group)
        sent = torch.cat([own[index] for own, index in zip(flat_index, wanted, strict=True)])
        places = (sent - (sent // tokens + 1) * (tokens - columns)).to(rows.device, non_blocking=True)
        last = rows.new_zeros(batch * columns, *rows.shape[1:]).index_copy_(0, places, rows)
        return last.unflatten(0, (batch, columns))

    def collect(self, local: Tensor, held: Placement) -> Tensor:
        """As `gather`, for rows at other stream positions than the tokens'. All other slots get zeros."""
        rows = all_gather(local[: held.counts[self.group.rank]], held.counts, self.group)
        whole = rows.new_zeros(self.unpadded.shape[0] * self.unpadded.shape[1], *rows.shape[1:])
        flat_index = self.unpadded.flat_index[torch.cat(held.owned)].to(rows.device, non_blocking=True)
        return whole.index_copy_(0, flat_index, rows).unflatten(0, self.unpadded.shape)


def make_partition(
    unpadded: UnpaddedBatch,
    config: Any,
    strategy: str,
    settings: Settings,
    group: Group,
    like: Tensor,
    checkpointed: bool = False,
) -> tuple[Partition, list[Estimate]]:
    """Picks the layout and places the tokens, for a text `config` and weights `like` this. Also says why."""
    config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    heads = config.num_attention_heads
    workload = Workload(
        masks=expected_masks(unpadded, config),
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        element_size=like.element_size(),
        nodes=group.nodes,
        hardware=CPU if like.device.type == "cpu" else ACCELERATOR,
        checkpointed=checkpointed,
    )
    estimates = rank_layouts(workload, strategy, settings.head_degree_for(group.size), settings.head_chunks)
    layout = estimates[0].layout
    work = torch.stack([mask.work.double() * share for mask, share in workload.masks]).sum(0)
    return Partition(unpadded, layout, place(work, layout), group), estimates


def expected_masks(unpadded: UnpaddedBatch, config: Any) -> list[tuple[Ranges, float]]:
    """The masks that a configuration suggests, with their shares of the layers.

    They only steer the balance: tokens are placed before the model describes its masks, and those are what is computed.
    """
    window = getattr(config, "sliding_window", None)
    kinds = [kind for kind in getattr(config, "layer_types", None) or () if kind != "linear_attention"]
    sliding = 0.0 if not window else kinds.count("sliding_attention") / len(kinds) if kinds else 1.0
    shares = {None: 1 - sliding, (window or 1) - 1: sliding}
    return [
        (banded(unpadded.cu_seqlens, unpadded.cu_seqlens, left, 0), share) for left, share in shares.items() if share
    ]
