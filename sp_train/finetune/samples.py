"""Which samples make up each step. They depend on the global batch size alone, never on the number of groups.

Accelerate assigns micro-batches in turn, so step k gets samples [k * batch, (k + 1) * batch) of the epoch's order.
Only the end of an epoch needs care: there Accelerate would repeat samples until every group has a micro-batch.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler
from transformers import TrainingArguments

from sp_train.comm.groups import current_group
from sp_train.finetune.recipe import RecipeError
from sp_train.finetune.regrouping import Regrouping

_DUMMY = -1


def batch_size(args: TrainingArguments) -> int:
    """Distinct samples in one step."""
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * current_group().count


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


class EpochOrder(Sampler[int]):
    """`keep` of the `samples`, once each, then dummies up to a multiple of `multiple`. With no seed, in order."""

    def __init__(self, samples: int, multiple: int, seed: int | None, keep: int) -> None:
        self.samples, self.seed, self.keep = samples, seed, keep
        self.dummies = -keep % multiple
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.keep + self.dummies

    def __iter__(self) -> Iterator[int]:
        if self.seed is None:
            order = torch.arange(self.samples)
        else:  # the stock Trainer's order
            order = torch.randperm(self.samples, generator=torch.Generator().manual_seed(self.seed + self.epoch))
        yield from map(int, order[: self.keep].numpy())
        yield from [_DUMMY] * self.dummies


class RegroupedOrder(Sampler[tuple[int, ...]]):
    """The same steps as `order`, each regrouped into micro-batches by their tokens.

    The Trainer counts a micro-batch for each sample. Those that are not needed are empty, and come first in the step.
    """

    def __init__(self, order: EpochOrder, step: int, regrouping: Regrouping) -> None:
        self.order, self.step, self.regrouping = order, step, regrouping

    def set_epoch(self, epoch: int) -> None:
        self.order.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.order)

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        indices = iter(self.order)
        while step := list(itertools.islice(indices, self.step)):
            micro_batches = self.regrouping([index for index in step if index != _DUMMY])
            yield from [()] * (len(step) - len(micro_batches))
            yield from map(tuple, micro_batches)


def train_order(dataset: Any, args: TrainingArguments, regrouping: Regrouping | None) -> Sampler | None:
    """None for a stream, which has an order of its own."""
    if isinstance(dataset, IterableDataset):
        return None
    keep = len(dataset) - (len(dataset) % batch_size(args) if args.dataloader_drop_last else 0)
    if keep == 0:
        raise RecipeError(f"dataloader_drop_last drops all {len(dataset)} samples: a step takes {batch_size(args)}.")
    seed = data_seed(args) if args.train_sampling_strategy == "random" else None
    order = EpochOrder(len(dataset), args.per_device_train_batch_size * current_group().count, seed, keep)
    return order if regrouping is None else RegroupedOrder(order, batch_size(args), regrouping)


def tokens_before(step: int, dataset: Any, args: TrainingArguments) -> range:
    """The tokens that a run has seen after `step` steps. The oldest checkpoints count those of dummy samples too."""
    order: Any = train_order(dataset, args, None)
    batch, tokens = batch_size(args), 0
    epochs, rest = divmod(step, math.ceil(len(order) / batch))
    for epoch in range(epochs + 1):
        order.set_epoch(epoch)
        taken = itertools.islice(order, rest * batch if epoch == epochs else None)
        tokens += sum(int(dataset.lengths[index]) for index in taken if index != _DUMMY)
    return range(tokens, tokens + 2 * (batch - 1) * epochs + 1, 2)


def eval_order(dataset: Any, args: TrainingArguments) -> EpochOrder:
    return EpochOrder(len(dataset), args.per_device_eval_batch_size * current_group().count, None, len(dataset))


@dataclass
class WithDummies(Dataset):
    """A dummy sample is an item with no rows, which the collator makes into two tokens with no label."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        """The items of one micro-batch. `RegroupedOrder` gives it as a single index, which is a tuple."""
        wanted = indices[0] if isinstance(indices[0], tuple) else indices
        return [self.dataset[index] for index in wanted if index != _DUMMY] or [[]]


@dataclass
class Endless(IterableDataset):
    """A stream that starts again at its end. The Trainer resumes by skipping batches, within one pass only."""

    stream: Any

    def __iter__(self) -> Iterator[Any]:
        for epoch in itertools.count():
            self.stream.set_epoch(epoch)
            items = iter(self.stream)
            if (first := next(items, None)) is None:  # a worker's share of a short stream may be empty
                return
            yield first
            yield from items
