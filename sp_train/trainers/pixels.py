"""Splits a batch's pixels on the rank that has read it, so that each rank gets only the pieces that it will encode."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from sp_train.batch.media import DividedPixels, Division, Piece, PixelShare
from sp_train.comm.broadcast import HostBroadcast
from sp_train.comm.failures import on_every_rank
from sp_train.errors import SequenceParallelError
from sp_train.models.media.division import DividedMedia
from sp_train.models.media.lockstep import tower_owner
from sp_train.models.sharding import Sharding
from sp_train.trainers.collator import DividedCollator
from sp_train.trainers.reading import PixelReader

_STEPS = ("compute_loss", "training_step", "prediction_step")  # the Trainer's methods that see a batch


class Splitter(Protocol):
    def split(self, batch: Any) -> tuple[Any, Iterable[Any] | None]:
        """On the reading rank: what all ranks get, and what each gets alone, if anything."""

    def join(self, common: Any, own: Any) -> Any:
        """On every rank: its batch. `own` is None if nothing was split off."""


def splitter_for(trainer: Any, sharding: Sharding, broadcast: HostBroadcast) -> Splitter | None:
    """For one of the trainer's data loaders."""
    if isinstance(trainer.data_collator, DividedCollator):
        return ListSplitter(PixelReader(trainer.data_collator, sharding.parts.model))
    # A user's own step might look at the pixels on one rank alone, and wait there for the others' pieces.
    own = [
        base for base in type(trainer).__mro__ if not base.__module__.startswith(("transformers.", "trl.", "sp_train."))
    ]
    if broadcast.group.size == 1 or any(step in vars(base) for base in own for step in _STEPS):
        return None
    media = sharding.adapter.media
    divides = isinstance(media, DividedMedia) and media.divides_tower
    return TensorSplitter(sharding, cast(DividedMedia, media), broadcast) if divides else None


@dataclass(frozen=True)
class ListSplitter:
    """For the batches of `read_data`, which only list their media. Every rank gets all of one, and reads its own."""

    reader: PixelReader

    def split(self, batch: Any) -> tuple[Any, None]:
        return batch, None

    def join(self, common: Any, own: None) -> Any:
        return self.reader.start(common)


@dataclass(frozen=True)
class _Whole:
    """A tensor that has been split."""

    like: Tensor  # on the meta device
    places: dict[int, tuple[tuple[int, ...], int]]  # each piece's strides and offset in it, by the piece's index


@dataclass(frozen=True)
class TensorSplitter:
    """For batches that come with all their pixels."""

    sharding: Sharding
    media: DividedMedia
    broadcast: HostBroadcast

    def split(self, batch: Any) -> tuple[Any, Iterable[dict[int, Piece]] | None]:
        in_pieces = [key for key in self.media.host_keys if key not in self.media.unread_keys]
        keys = [key for key in in_pieces if batch.get(key) is not None] if isinstance(batch, Mapping) else []
        if not keys or not all(isinstance(batch[key], Tensor) for key in keys):
            return batch, None
        tensors = {key: batch[key].detach().cpu().contiguous() for key in keys}
        try:
            pieces = self.media.pieces(tower_owner(self.sharding.parts), {**batch, **tensors})
        except SequenceParallelError:  # the model says so, if the batch is still like that by then
            return batch, None
        division = self.media.divide(pieces, self.sharding)

        wholes = {key: _Whole(tensor.to("meta"), {}) for key, tensor in tensors.items()}
        for index, piece in enumerate(pieces):
            for key, view in self.media.tensors_of(piece).items():
                wholes[key].places[index] = view.stride(), view.storage_offset() - tensors[key].storage_offset()
        common = copy(batch)
        for key in keys:
            common[key] = None
        ranks = range(self.broadcast.group.size)
        shares = ({index: pieces[index].map(Tensor.clone) for index in division.encoded_by(rank)} for rank in ranks)
        return (common, _Described(division, wholes)), shares

    def join(self, common: Any, own: dict[int, Piece] | None) -> Any:
        if own is None:
            return common
        batch, described = common
        share = PixelShare(described.division, own, described.wholes)
        for key, whole in described.wholes.items():
            gather = cache(partial(self._gather, key, whole, share))
            batch[key] = DividedPixels(share, whole.like, gather)
        return batch

    def _gather(self, key: str, whole: _Whole, share: PixelShare) -> Tensor:
        own = {index: self.media.tensors_of(piece).get(key) for index, piece in share.pieces.items()}
        parts = {
            index: part for held in on_every_rank(lambda: own, self.broadcast.handle) for index, part in held.items()
        }
        tensor = torch.zeros_like(whole.like, device="cpu")  # between the pieces there is only padding
        for index, (strides, start) in whole.places.items():
            part = parts[share.division.originals[index]]
            assert part is not None
            tensor.as_strided(part.shape, strides, start).copy_(part)
        return tensor


@dataclass(frozen=True)
class _Described:
    division: Division
    wholes: dict[str, _Whole]
