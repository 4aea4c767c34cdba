"""Which samples make up each step. They depend on the global batch size alone, never on the number of groups.

Accelerate deals micro-batches round-robin, so step k gets samples [k * batch, (k + 1) * batch) of the epoch's order.
Only the end of an epoch needs care: there Accelerate would repeat samples until every group has a micro-batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

from sp_train.finetune.data import DataError

_FILLER = -1


class EpochOrder(Sampler[int]):
    """Each of `samples` indices once, then fillers up to a multiple of `multiple`. With no seed, in file order."""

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
class _Filler:
    sample: Any


@dataclass
class WithFillers(Dataset):
    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return _Filler(self.dataset[0]) if index == _FILLER else self.dataset[index]


@dataclass
class WithoutFillers:
    """Collates the real samples. A group that has none still has to take part, so it gets a batch with no labels."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> Any:
        if real := [sample for sample in samples if not isinstance(sample, _Filler)]:
            return self.collate(real)
        batch = self.collate([samples[0].sample])
        batch["labels"] = torch.full_like(batch["labels"], -100)
        return batch


@dataclass
class Endless(IterableDataset):
    """A stream that starts again at its end. The Trainer resumes by skipping batches, within one pass only."""

    stream: Any

    def __iter__(self) -> Iterator[Any]:
        while True:
            empty = True
            for sample in self.stream:
                empty = False
                yield sample
            if empty and get_worker_info() is None:
                raise DataError("The streamed data set has no usable rows. Check it with `sp-train data`.")
            if empty:  # more workers than rows
                return
