"""Divided reading: each rank decodes and preprocesses only the images, frames and audio that it will encode.

    the first rank's loader     DividedCollator    ids, labels and grids, from headers and indexes
    the first rank              _Splitter.split    divides the pieces, and tells each rank which recordings are its own
    every rank's threads        _Reading           decode those, one micro-batch ahead of the model

The Trainer collects all of a step's micro-batches before it runs the first. They hold no pixels until their turn.
"""

import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sp_train.batch.media import MODALITIES, DividedPixels, Division, Piece, PixelShare, divide
from sp_train.comm.broadcast import HostBroadcast
from sp_train.comm.failures import on_every_rank
from sp_train.data.collate import Collator, join_media
from sp_train.data.encode import IGNORE
from sp_train.data.errors import BadRow
from sp_train.data.media.items import MediaItem, Recording
from sp_train.data.records import Row
from sp_train.errors import SequenceParallelError
from sp_train.models.media.division import DividedMedia
from sp_train.models.sharding import Sharding
from sp_train.trainers.pixels import MEDIA

DEFAULT_THREADS = 2


@dataclass(frozen=True)
class _Span:
    """Where a sample lies in its batch."""

    name: str  # of its row in the data
    row: int
    tokens: range


@dataclass(frozen=True)
class _Unread:
    """A `MediaItem`. It holds no tensor, since each would take a file descriptor on its way from a worker."""

    span: _Span
    recording: Recording
    shapes: dict[str, tuple[int, ...]]  # of its pixels
    details: dict[str, np.ndarray]  # its other tensors, such as its grid

    @classmethod
    def of(cls, item: MediaItem, span: _Span) -> "_Unread":
        shapes = {key: tuple(tensor.shape) for key, tensor in item.tensors.items() if tensor.is_meta}
        details = {key: tensor.numpy() for key, tensor in item.tensors.items() if not tensor.is_meta}
        return cls(span, item.recording, shapes, details)

    def tensors(self) -> dict[str, Tensor]:
        pixels = {key: torch.empty(shape, device="meta") for key, shape in self.shapes.items()}
        return pixels | {key: torch.from_numpy(array) for key, array in self.details.items()}


@dataclass
class _Task:
    """A recording for one rank to read."""

    recording: Recording
    picks: dict[int, int] = field(default_factory=dict)  # for a piece of the batch, which of the recording's it is
    spans: set[_Span] = field(default_factory=set)  # the samples that need it


@dataclass(frozen=True)
class _Described:
    division: Division
    keys: frozenset[str]  # of the batch's pixels


class DividedCollator:
    """For a Trainer with a parallelized model. A step calls `with_pixels` on its batch."""

    def __init__(self, collator: Collator, threads: int = 0) -> None:
        self.collator, self.threads = collator, threads or DEFAULT_THREADS
        self._divides = False

    def splitter(self, sharding: Sharding, broadcast: HostBroadcast) -> "_Splitter | None":
        """Called before a loader starts. Where every rank runs the whole tower, batches come with their pixels."""
        media = sharding.adapter.media
        self._divides = isinstance(media, DividedMedia)
        return _Splitter(self, sharding, media, broadcast) if isinstance(media, DividedMedia) else None

    def __call__(self, items: Sequence[Sequence[Row]]) -> Mapping[str, Any]:
        if not self._divides:
            return self.collator(items)
        rows, unread = self.collator.samples(items), []
        for number, samples in enumerate(rows):
            start = 0
            for row, sample in samples:
                span = _Span(str(row), number, range(start, start + len(sample.input_ids)))
                unread += [_Unread.of(one, span) for one in sample.media]
                start = span.tokens.stop
        batch = self.collator.tokens([[sample for _, sample in samples] for samples in rows])
        details = join_media([[{key: torch.from_numpy(x) for key, x in one.details.items()} for one in unread]])
        return {**batch, **details, MEDIA: unread} if unread else batch


class _Splitter:
    """Serves one data loader."""

    def __init__(
        self, owner: DividedCollator, sharding: Sharding, media: DividedMedia, broadcast: HostBroadcast
    ) -> None:
        self.collator, self.threads, self.broadcast = owner.collator, owner.threads, broadcast
        self._sharding, self._media = sharding, media
        # Threads, since decoding and resizing release the GIL, and pixels then need no shared memory and no copy.
        # As in torch's own pinning thread, the number of threads for an operator is set for that thread alone.
        self.pool = ThreadPoolExecutor(
            owner.threads, "sp_train-media", initializer=torch.set_num_threads, initargs=(1,)
        )
        self._last: weakref.ref[_Reading] | None = None

    def pieces(self, tensors: Mapping[str, Tensor]) -> list[Piece]:
        return self._media.pieces(self._sharding.parts.backbone, tensors)

    def pieces_read(self, recording: Recording, tensors: dict[str, Tensor]) -> list[Piece]:
        """A stretch of audio is one piece. Taken for a clip, it might be cut again."""
        hearing = self.collator.encoder.media.hearing
        if hearing and recording.kind == "audio":
            return [Piece("audio", hearing.spectrogram(tensors))]
        return self.pieces(tensors)

    def split(self, batch: Any) -> tuple[Any, list[list[_Task]] | None]:
        if MEDIA not in batch:
            return batch, None
        found = [(*source, unread.span) for unread in batch[MEDIA] for source in self._sources(unread)]
        found.sort(key=lambda source: MODALITIES.index(source[0].modality))
        outlines = [piece.outline for piece, *_ in found]
        identities: list[Hashable] = [(piece.outline, recording, pick) for piece, recording, pick, _ in found]
        size, shares = self.broadcast.group.size, self._sharding.settings.share_prefixes
        division = divide(outlines, size, identities if shares else None)

        tasks: list[dict[Recording, _Task]] = [{} for _ in range(size)]
        for index, (_, recording, pick, span) in enumerate(found):
            task = tasks[division.holders[index]].setdefault(recording, _Task(recording))
            task.picks[division.originals[index]] = pick
            task.spans.add(span)
        keys = frozenset(key for unread in batch[MEDIA] for key in unread.shapes)
        return {**batch, MEDIA: _Described(division, keys)}, [list(own.values()) for own in tasks]

    def join(self, common: dict[str, Any], own: list[_Task]) -> dict[str, Any]:
        reading = _Reading(self, common[MEDIA], own)
        last = None if self._last is None else self._last()
        if last is None or last.was_taken:
            reading.start()
        else:
            last.following = reading
        self._last = weakref.ref(reading)
        return common | {MEDIA: reading}

    def _sources(self, unread: _Unread) -> Iterator[tuple[Piece, Recording, int]]:
        """Each piece, with the shortest recording that gives it, and its place among that recording's pieces."""
        frames = self.collator.encoder.media.vision.frames_per_patch
        for number, piece in enumerate(self.pieces(unread.tensors())):
            if unread.recording.kind == "video":
                yield piece, unread.recording.frames_from(number * frames, frames), 0
            elif unread.recording.kind == "audio":
                yield piece, unread.recording.frames_from(piece.start, len(piece.pixels)), 0
            else:
                yield piece, unread.recording, number


Read = tuple[dict[int, Piece], dict[_Span, str]]  # pieces by their index, and the faults of samples


class _Reading:
    """One micro-batch's pixels on one rank. It starts when the micro-batch before it is taken."""

    def __init__(self, splitter: _Splitter, described: _Described, tasks: list[_Task]) -> None:
        self._splitter, self._described, self._tasks = splitter, described, tasks
        self.following: _Reading | None = None
        self.was_taken = False
        self._runs: list[Future[Read]] | None = None
        self._unwanted = threading.Event()
        weakref.finalize(self, self._unwanted.set)

    def start(self) -> None:
        """Gives each thread an unbroken run of each kind's tasks, which it decodes with one seek."""
        if self._runs is None:
            splitter, count = self._splitter, self._splitter.threads
            kinds = [[task for task in self._tasks if task.recording.kind == kind] for kind in MODALITIES]
            runs = (own[len(own) * n // count : len(own) * (n + 1) // count] for own in kinds for n in range(count))
            self._runs = [splitter.pool.submit(_read, splitter, run, self._unwanted) for run in runs if run]

    def fill(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        self.start()
        if self.following is not None:
            self.following.start()
        # The Trainer keeps the batch, and so this object, until the step ends. The pixels go with the result alone.
        runs, self._runs, self.following, self.was_taken = self._runs or [], None, None, True
        pieces: dict[int, Piece] = {}

        def wait() -> dict[_Span, str]:
            faults: dict[_Span, str] = {}
            for run in runs:
                pieces.update(run.result()[0])
                faults |= run.result()[1]
            return faults

        filled = {key: value for key, value in batch.items() if key != MEDIA}
        everyone = on_every_rank(wait, self._splitter.broadcast.handle)
        for span, fault in {span: fault for faults in everyone for span, fault in faults.items()}.items():
            self._splitter.collator.skip_or_raise(span.name, fault)
            filled["labels"] = filled["labels"].clone()
            filled["labels"][span.row, span.tokens.start : span.tokens.stop] = IGNORE
        return filled | self._stand_ins(pieces)

    def _stand_ins(self, pieces: dict[int, Piece]) -> dict[str, DividedPixels]:
        division, keys = self._described.division, self._described.keys
        own = {}
        for index in division.encoded_by(self._splitter.broadcast.group.rank):
            modality, shape, detail = division.outlines[index]
            # A piece that could not be read belongs only to samples that have lost their labels.
            own[index] = replace(pieces.get(index) or Piece(modality, torch.ones(shape)), detail=detail)
        share = PixelShare(division, own)
        return {key: DividedPixels(share, keys, torch.empty(0, device="meta"), _never_whole) for key in keys}


def _read(splitter: _Splitter, tasks: list[_Task], unwanted: threading.Event) -> Read:
    reader = splitter.collator.encoder.media
    pieces: dict[int, Piece] = {}
    faults: dict[_Span, str] = {}
    results = None
    for number, task in enumerate(tasks):
        if unwanted.is_set():
            break
        results = results or reader.read([later.recording for later in tasks[number:]])
        try:
            found = splitter.pieces_read(task.recording, next(results))
        except BadRow as error:
            faults |= dict.fromkeys(task.spans, str(error))
            results = None
        else:
            pieces |= {index: found[pick] for index, pick in task.picks.items()}
    return pieces, faults


def _never_whole() -> Tensor:
    raise SequenceParallelError("No rank has this batch's whole pixels: each has read only those that it encodes.")
