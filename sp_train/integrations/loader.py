"""A data loader that one rank of each group reads, for all of them.

So a video is decoded once, and the ranks agree even under random augmentation.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from sp_train.comm.broadcast import HostBroadcast
from sp_train.errors import SequenceParallelError


@dataclass(frozen=True)
class Sharing:
    broadcast: HostBroadcast
    device: torch.device | None
    host_keys: tuple[str, ...]
    deal: bool  # whether each group picks its own batches out of one stream; otherwise the sampler has seen to that


class SharedLoader(DataLoader):
    """Takes the place of the plain loader inside Accelerate's, which goes on doing the epoch's bookkeeping."""

    sharing: Sharing
    note_last_round: Callable[[int], None]  # how many of the last round's samples are not repeats

    @staticmethod
    def install(prepared: Any, sharing: Sharing) -> Any:
        loader = prepared.base_dataloader
        loader.__class__ = SharedLoader
        loader.sharing, loader.note_last_round = sharing, lambda samples: setattr(prepared, "remainder", samples)
        return prepared

    def __len__(self) -> int:
        batches, groups = super().__len__(), self.sharing.broadcast.group.count if self.sharing.deal else 1
        return batches // groups if self.drop_last else -(-batches // groups)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        sharing = self.sharing
        group, source = sharing.broadcast.group, self._dealt() if sharing.deal else self._own()
        while True:
            item = failure = None
            if group.rank == 0:
                try:
                    item = next(source, None)
                except Exception as error:
                    failure = error
            # Reading draws random numbers. The others follow, so that the group keeps one random state.
            item, cause, random_state = sharing.broadcast((item, failure and repr(failure), torch.get_rng_state()))
            torch.set_rng_state(random_state)
            if cause:
                reader = group.index * group.size
                raise SequenceParallelError(f"The data loader failed on rank {reader}: {cause}") from failure
            if item is None:
                return
            batch, samples = item
            if samples is not None:
                self.note_last_round(samples)
            yield send_to_device(batch, sharing.device, skip_keys=list(sharing.host_keys)) if sharing.device else batch

    def _own(self) -> Iterator[tuple[Any, int | None]]:
        for batch in super().__iter__():
            yield batch, None

    def _dealt(self) -> Iterator[tuple[Any, int | None]]:
        """Deals a stream's samples as Accelerate's dispatcher does, but before collating, so that shapes may differ."""
        group = self.sharing.broadcast.group
        uncollated = copy(self)
        uncollated.__class__ = DataLoader  # type: ignore[assignment]
        alone = group.count == 1  # then the workers can collate
        uncollated.collate_fn = _Counted(self.collate_fn if alone else list, batched=self.batch_size is not None)
        batches, first = iter(uncollated), None
        while round_ := list(islice(batches, group.count)):
            if alone:
                yield round_[0]
            elif self.batch_size is None:  # the data set makes its own batches
                yield self.collate_fn(round_[group.index % len(round_)][0]), None
            elif len(round_) == group.count or not self.drop_last:
                samples = [sample for batch, _ in round_ for sample in batch]
                first, each = first or samples[: group.count], -(-len(samples) // group.count)
                filled = samples + list(islice(cycle(first), each * group.count - len(samples)))
                yield self.collate_fn(filled[group.index * each : (group.index + 1) * each]), len(samples)


@dataclass(frozen=True)
class _Counted:
    collate: Callable[[Any], Any]
    batched: bool

    def __call__(self, samples: Any) -> tuple[Any, int | None]:
        if not self.batched:
            return (samples if self.collate is list else self.collate(samples)), None
        return self.collate(samples), len(samples)
