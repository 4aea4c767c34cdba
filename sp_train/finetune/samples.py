"""Which samples make up each step. They depend on the global batch size alone, never on the number of groups.

Step k gets samples [k * batch, (k + 1) * batch) of the epoch's order, and the groups take its micro-batches in turn. At
the end of an epoch some of those may be empty, since no sample is repeated to fill them.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info
from transformers import TrainingArguments

from sp_train.comm.groups import Group, current_group
from sp_train.finetune.recipe import RecipeError
from sp_train.finetune.regrouping import Regrouping


def batch_size(args: TrainingArguments) -> int:
    """Distinct samples in one step."""
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * current_group().count


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


@dataclass
class EpochOrder:
    """One group's micro-batches in an epoch, as indices into the data set."""

    group: Group
    samples: int
    keep: int  # how many of them an epoch takes
    size: int  # of a micro-batch
    accumulation: int = 1
    seed: int | None = None  # with None, the samples come in their own order
    regrouping: Regrouping | None = None
    epoch: int = 0
    skipped: int = 0  # micro-batches that a resumed run has trained on

    def __len__(self) -> int:
        return math.ceil(self.keep / (self.size * self.group.count))

    def __iter__(self) -> Iterator[list[int]]:
        done, rest = divmod(self.skipped, self.accumulation)
        steps = itertools.islice(self.steps(), done, None)
        own = (one for step in steps for one in self._micro_batches(step)[self.group.index :: self.group.count])
        return itertools.islice(own, rest, None)

    def steps(self) -> Iterator[list[int]]:
        """The samples of all groups together."""
        if self.seed is None:
            order = torch.arange(self.samples)
        else:  # the stock Trainer's order
            order = torch.randperm(self.samples, generator=torch.Generator().manual_seed(self.seed + self.epoch))
        batch = self.size * self.accumulation * self.group.count
        return (order[start : min(start + batch, self.keep)].tolist() for start in range(0, self.keep, batch))

    def _micro_batches(self, step: list[int]) -> list[list[int]]:
        count = math.ceil(len(step) / (self.size * self.group.count)) * self.group.count
        if self.regrouping is None:
            return [step[number * self.size : (number + 1) * self.size] for number in range(count)]
        # The Trainer counts a micro-batch for each sample. Those that are not needed are empty, and come first.
        needed = self.regrouping(step)
        return [[]] * (count - len(needed)) + needed


@dataclass
class StreamOrder(IterableDataset[list[Any]]):
    """One group's micro-batches of a stream, which starts again at its end. So a run is one epoch to the Trainer."""

    group: Group
    stream: Any
    size: int
    skipped: int = 0  # micro-batches that a resumed run has trained on. They come out empty, and so cost no collating.

    def __iter__(self) -> Iterator[list[Any]]:
        worker, items = get_worker_info(), self._endless()
        for number in itertools.count(worker.id, worker.num_workers) if worker else itertools.count():
            if not (of_all_groups := list(itertools.islice(items, self.size * self.group.count))):
                return
            start = self.group.index * self.size
            yield [] if number < self.skipped else of_all_groups[start : start + self.size]

    def _endless(self) -> Iterator[Any]:
        for epoch in itertools.count():
            self.stream.set_epoch(epoch)
            items = iter(self.stream)
            if (first := next(items, None)) is None:  # a worker's share of a short stream may be empty
                return
            yield first
            yield from items


def train_order(dataset: Any, args: TrainingArguments, regrouping: Regrouping | None) -> EpochOrder | StreamOrder:
    group, size = current_group(), args.per_device_train_batch_size
    if isinstance(dataset, IterableDataset):
        return StreamOrder(group, dataset, size)
    keep = len(dataset) - (len(dataset) % batch_size(args) if args.dataloader_drop_last else 0)
    if keep == 0:
        raise RecipeError(f"dataloader_drop_last drops all {len(dataset)} samples: a step takes {batch_size(args)}.")
    seed = data_seed(args) if args.train_sampling_strategy == "random" else None
    return EpochOrder(group, len(dataset), keep, size, args.gradient_accumulation_steps, seed, regrouping)


def eval_order(dataset: Any, args: TrainingArguments) -> EpochOrder:
    return EpochOrder(current_group(), len(dataset), len(dataset), args.per_device_eval_batch_size)


def tokens_before(step: int, dataset: Any, args: TrainingArguments) -> range:
    """The tokens that a run has seen after `step` steps. The oldest checkpoints count those of dummy samples too."""
    order = train_order(dataset, args, None)
    assert isinstance(order, EpochOrder)
    batch, tokens = batch_size(args), 0
    epochs, rest = divmod(step, math.ceil(order.keep / batch))
    for epoch in range(epochs + 1):
        order.epoch = epoch
        taken = itertools.islice(order.steps(), rest if epoch == epochs else None)
        tokens += sum(int(dataset.lengths[index]) for samples in taken for index in samples)
    return range(tokens, tokens + 2 * (batch - 1) * epochs + 1, 2)
