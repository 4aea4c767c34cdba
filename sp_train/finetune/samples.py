"""Which samples make up each step. They depend on the global batch size alone, never on the number of groups.

Accelerate deals micro-batches round-robin, so step k gets samples [k * batch, (k + 1) * batch) of the epoch's order.
Only the end of an epoch needs care: there Accelerate would repeat samples until every group has a micro-batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

_FILLER = -1


class EpochOrder(Sampler[int]):
    """`keep` of the `samples`, once each, then fillers up to a multiple of `multiple`. With no seed, in file order."""

    def __init__(self, samples: int, multiple: int, seed: int | None, keep: int) -> None:
        self.samples, self.seed, self.keep = samples, seed, keep
        self.fillers = -keep % multiple
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.keep + self.fillers

    def __iter__(self) -> Iterator[int]:
        if self.seed is None:
            order = torch.arange(self.samples)
        else:  # the stock Trainer's order
            order = torch.randperm(self.samples, generator=torch.Generator().manual_seed(self.seed + self.epoch))
        yield from map(int, order[: self.keep].numpy())
        yield from [_FILLER] * self.fillers


@dataclass
class WithFillers(Dataset):
    """A filler is an item with no rows, which the collator makes into two tokens with no label."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return [] if index == _FILLER else self.dataset[index]


@dataclass
class Endless(IterableDataset):
    """A stream that starts again at its end. The Trainer resumes by skipping batches, within one pass only."""

    stream: Any

    def __iter__(self) -> Iterator[Any]:
        delivered = True
        while delivered:  # a worker's share of a short stream may be empty
            delivered = False
            for item in self.stream:
                delivered = True
                yield item
