"""Which rank holds which cached keys. Host tensors only, and the same on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sp_train.layout.rows import Rows
from sp_train.models.generation.buffer import GrowingBuffer

ROW = 1 << 32  # a key is numbered `row * ROW + column`, so a row can grow and what a query sees is still a range


def number(rows: Tensor, columns: Tensor | int) -> Tensor:
    return rows * ROW + columns


def in_turn(keys: Tensor, size: int) -> tuple[Tensor, ...]:
    """Each row's keys go to the ranks in turn. Rows start at different ranks, so one step's keys are spread too."""
    turn = (keys // ROW + keys % ROW) % size
    return tuple(keys[turn == rank] for rank in range(size))


@dataclass(frozen=True)
class Move:
    """The arguments of `route` that take the keys from their holders to their keepers."""

    held: Sequence[Tensor]
    wanted: Sequence[Tensor]


class CacheIndex:
    """The keys of all layers that have one window. Each rank's are in the order of its buffers."""

    def __init__(self, window: int | None, rank: int, size: int) -> None:
        self.window, self.rank = window, rank
        self.held = self.kept = (torch.empty(0, dtype=torch.int64),) * size  # during this forward, and after it
        self.change: Rows | Move | None = None  # from the one to the other
        self._buffers = [GrowingBuffer(keys) for keys in self.held]  # with no window, a step only appends

    @property
    def own(self) -> Tensor:
        return self.held[self.rank]

    def advance(self, arriving: Sequence[Tensor], next_columns: Tensor, spread: bool = False) -> None:
        """Adds a forward's new keys, and drops those that no token from each row's `next_columns` on can see.

        A prompt's last window lies on the few ranks that ran its end. `spread` spreads it over them all.
        """
        if self.window is None:
            self.held = self.kept = tuple(old.append(new) for old, new in zip(self._buffers, arriving, strict=True))
            return
        self.held = tuple(torch.cat(pair) for pair in zip(self.kept, arriving, strict=True))
        stays = [keys % ROW > next_columns[keys // ROW] - self.window for keys in self.held]
        self.kept = tuple(keys[stay] for keys, stay in zip(self.held, stays, strict=True))
        self.change = None if stays[self.rank].all() else Rows(stays[self.rank].nonzero().flatten())
        if spread:
            self.kept = in_turn(torch.cat(self.kept).sort().values, len(self.kept))
            known = torch.cat(self.held).sort().values  # `route` wants small numbers
            held, wanted = ([torch.searchsorted(known, keys) for keys in side] for side in (self.held, self.kept))
            self.change = Move(held, wanted)
