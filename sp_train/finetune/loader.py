"""A run's micro-batches, on one way from the rows to the model. Every rank takes each step of it by itself.

    EpochOrder, StreamOrder    this group's rows, in an order that follows from the seed
    DividedCollator            their ids, labels and grids, and the list of their media; in workers, if there are any
    PixelReader                this rank's pixels, in threads, one micro-batch ahead
    with_pixels                the trainer waits for those when the micro-batch's turn has come

So the ranks of a group need not send each other their batches. They only compare a checksum.
"""

import itertools
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from sp_train.comm.failures import on_every_rank
from sp_train.data import PreparedData
from sp_train.finetune.objectives import Batch
from sp_train.finetune.samples import EpochOrder, StreamOrder
from sp_train.trainers.collator import DividedCollator
from sp_train.trainers.reading import PixelReader


class Loader:
    """As much of a data loader as the Trainer uses. All ranks of the job make it together."""

    def __init__(
        self, data: PreparedData, order: EpochOrder | StreamOrder, model: nn.Module, args: TrainingArguments
    ) -> None:
        collator = DividedCollator(data.collator, args.dataloader_num_workers)
        self.dataset, self._order, self._skipped = data.dataset, order, 0
        self._reader = PixelReader(collator, model)
        # A download, a stream's check and the like are not worth repeating. The first rank then collates for all.
        self._collates = data.collates_cheaply or order.group.rank == 0
        source: dict[str, Any] = {"dataset": data.dataset, "batch_sampler": order}
        self._batches = DataLoader(
            **source if isinstance(order, EpochOrder) else {"dataset": order, "batch_size": None},
            collate_fn=partial(_collate, collator),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )

    def __len__(self) -> int:
        return len(self._batches)

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self._order, EpochOrder):
            self._order.epoch = epoch

    def skipping(self, count: int) -> "Loader":
        """Its next pass begins after so many micro-batches."""
        self._skipped = count
        return self

    def __iter__(self) -> Iterator[Batch]:
        self._order.skipped, self._skipped = self._skipped, 0
        made: Iterator[Batch] = iter(self._batches if self._collates else ())
        if isinstance(self._order, StreamOrder):
            made = itertools.islice(made, self._order.skipped, None)
        started = map(self._reader.start, iter(partial(self._next, made), None))
        batch = next(started, None)
        while batch is not None:
            following = next(started, None)  # so that it is decoded while this one runs
            yield batch
            batch = following

    def _next(self, made: Iterator[Batch]) -> Batch | None:
        """The same on all ranks of the group, or an error on all.

        They differ if only some could read a row, and the others have skipped it. The first rank's batch then holds.
        """
        batch, broadcast = None, self._reader.broadcast

        def checksum() -> int | None:
            nonlocal batch
            batch = next(made, None)
            return None if batch is None else zlib.crc32(batch["input_ids"].numpy())

        checksums = on_every_rank(checksum, broadcast.handle) if broadcast.handle else [checksum()]
        return batch if len(set(checksums)) == 1 else broadcast(batch)


def _collate(collator: DividedCollator, items: list[Any]) -> Batch:
    """An empty micro-batch becomes two tokens with no label."""
    return collator(items or [[]])
