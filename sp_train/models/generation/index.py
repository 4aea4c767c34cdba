"""Which rank holds which cached keys. Host tensors only, and the same on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sp_train.layout.rows import Rows
from sp_train.models.generation.buffer import GrowingBuffer
from sp_train.models.generation.key_map import ROW, KeyMap


def round_robin(keys: Tensor, size: int) -> tuple[Tensor, ...]:
    """Each row's keys go to the ranks in turn. Rows start at different ranks, so one step's keys are spread too."""
    if size == 1:
        return (keys,)
    turn = (keys // ROW + keys % ROW) % size
    return tuple(keys[turn == rank] for rank in range(size))


@dataclass(frozen=True)
class Move:
    """The arguments of `route` that take keys from the ranks that hold them to those that want them."""

    held: Sequence[Tensor]
    wanted: Sequence[Tensor]

    @classmethod
    def between(cls, held: Sequence[Tensor], wanted: Sequence[Tensor]) -> "Move":
        known = torch.cat(list(held)).sort().values  # `route` needs small numbers
        return cls(*([torch.searchsorted(known, keys) for keys in side] for side in (held, wanted)))


class CacheIndex:
    """The keys of all layers that have one window. Each rank's are in the order of its buffers."""

    def __init__(self, window: int | None, rank: int, size: int) -> None:
        self.window = window
        self.reset((torch.empty(0, dtype=torch.int64),) * size, rank)

    def reset(self, keys: Sequence[Tensor], rank: int) -> None:
        """The ranks now hold these `keys`, and this one is `rank` among them."""
        self.rank = rank
        self.held = self.kept = tuple(keys)  # during this forward, and after it
        self.change: Rows | Move | None = None  # from the one to the other
        self._buffers = [GrowingBuffer(own) for own in keys]  # with no window, a step only appends
        for buffer, own in zip(self._buffers, keys, strict=True):
            buffer.append(own)

    @property
    def own(self) -> Tensor:
        return self.held[self.rank]

    def first_visible(self, next_columns: Tensor) -> Tensor:
        """The first column that a token at `next_columns`, or after it, can see."""
        return torch.zeros_like(next_columns) if self.window is None else next_columns - self.window + 1

    def advance(
        self, arriving: Sequence[Tensor], key_map: KeyMap, rows: Tensor, next_columns: Tensor, spread: bool
    ) -> None:
        """Adds a forward's new keys, and drops those that none of the `rows` can see from its `next_columns` on.

        A prompt's last window lies on the few ranks that ran its end. `spread` spreads it over them all.
        """
        if self.window is None:
            self.held = self.kept = tuple(old.append(new) for old, new in zip(self._buffers, arriving, strict=True))
            return
        self.held = tuple(torch.cat(pair) for pair in zip(self.kept, arriving, strict=True))
        visible = key_map.are_read(torch.cat(self.held), rows, self.first_visible(next_columns))
        stays = visible.split([len(keys) for keys in self.held])
        self.kept = tuple(keys[stay] for keys, stay in zip(self.held, stays, strict=True))
        self.change = None if stays[self.rank].all() else Rows(stays[self.rank].nonzero().flatten())
        if spread:
            self.kept = round_robin(torch.cat(self.kept).sort().values, len(self.kept))
            self.change = Move.between(self.held, self.kept)
