"""A data loader that one rank of each group reads, for all of them.

So the ranks agree, even under random augmentation. Each gets the whole batch, but only its own pixels.
"""

import math
import random
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor
from torch.utils.data import DataLoader

from sp_train.comm.broadcast import HostBroadcast
from sp_train.errors import SequenceParallelError
from sp_train.trainers.pixels import Splitter

Counted = tuple[Any, int | None]  # a batch, and how many samples of its round of batches are no repeats, if known


@dataclass(frozen=True)
class Sharing:
    broadcast: HostBroadcast
    device: torch.device | None
    host_keys: tuple[str, ...]
    one_stream: bool  # from which each group picks its own batches; otherwise the sampler has seen to that
    splitter: Splitter | None = None  # without one, every rank gets all of a batch


class HostRandomState:
    """A snapshot of Python's, NumPy's and torch's generators on the host, which another rank can take on."""

    def __init__(self) -> None:
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)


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
        batches, groups = super().__len__(), self.sharing.broadcast.group.count if self.sharing.one_stream else 1
        return batches // groups if self.drop_last else math.ceil(batches / groups)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        sharing = self.sharing
        source = self._from_stream() if sharing.one_stream else self._own()
        while (shared := self._share_next(source)) is not None:
            batch, samples = shared
            if samples is not None:
                self.note_last_round(samples)
            yield send_to_device(batch, sharing.device, skip_keys=list(sharing.host_keys)) if sharing.device else batch

    def _share_next(self, source: Iterator[Counted]) -> Counted | None:
        """The first rank's next batch, with only this rank's pixels."""
        broadcast, splitter = self.sharing.broadcast, self.sharing.splitter
        item = shares = failure = None
        if broadcast.group.rank == 0:
            try:
                if (item := next(source, None)) is not None:
                    common, shares = splitter.split(item[0]) if splitter else (item[0], None)
                    item = (common if broadcast.group.size == 1 else recursively_apply(_compact, common), item[1])
            except Exception as error:
                item, failure = None, error
        # Reading draws random numbers. The others follow, so that the group keeps one random state.
        message = (item, shares is not None, failure and repr(failure), HostRandomState())
        item, is_split, cause, random_state = broadcast(message)
        random_state.restore()
        if cause:
            reader = broadcast.group.index * broadcast.group.size
            raise SequenceParallelError(f"The data loader failed on rank {reader}: {cause}") from failure
        if item is None or splitter is None:
            return item
        return splitter.join(item[0], broadcast.scatter(shares or ()) if is_split else None), item[1]

    def _own(self) -> Iterator[Counted]:
        for batch in super().__iter__():
            yield batch, None

    def _from_stream(self) -> Iterator[Counted]:
        """Shares a stream out as Accelerate's dispatcher does, but before collating, so that shapes may differ."""
        group = self.sharing.broadcast.group
        uncollated = copy(self)
        uncollated.__class__ = DataLoader  # type: ignore[assignment]
        alone = group.count == 1  # then the workers can collate
        uncollated.collate_fn = _CountingCollator(
            self.collate_fn if alone else list, batched=self.batch_size is not None
        )
        batches, first = iter(uncollated), None
        while round_ := list(islice(batches, group.count)):
            if alone:
                yield round_[0]
            elif self.batch_size is None:  # the data set makes its own batches
                yield self.collate_fn(round_[group.index % len(round_)][0]), None
            elif len(round_) == group.count or not self.drop_last:
                samples = [sample for batch, _ in round_ for sample in batch]
                first = first or samples[: group.count]
                each = math.ceil(len(samples) / group.count)
                filled = samples + list(islice(cycle(first), each * group.count - len(samples)))
                yield self.collate_fn(filled[group.index * each : (group.index + 1) * each]), len(samples)


@dataclass(frozen=True)
class _CountingCollator:
    collate: Callable[[Any], Any]
    batched: bool

    def __call__(self, samples: Any) -> Counted:
        if not self.batched:
            return (samples if self.collate is list else self.collate(samples)), None
        return self.collate(samples), len(samples)


def _compact(tensor: Tensor) -> Tensor:
    """On the host, and no view of more memory than its own."""
    is_view = tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.detach().to("cpu", copy=is_view)
