"""Divided reading: each rank decodes and preprocesses only the images, frames and audio that it will encode.

    DividedCollator      makes ids, labels and grids from headers and indexes, and lists the media as `batch["media"]`
    PixelReader.start    divides them, alike on every rank, and has threads decode this rank's, one batch ahead
    with_pixels          waits for those threads, and hands the model this rank's pieces

The Trainer collects all of a step's micro-batches before it runs the first. They hold no pixels until their turn.
"""

import math
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sp_train.batch.media import MODALITIES, DividedPixels, Division, Piece, PixelShare, holds_pixels
from sp_train.batch.unpadded import IGNORED
from sp_train.comm.broadcast import HostBroadcast
from sp_train.comm.failures import on_every_rank
from sp_train.data import DataOptions, prepare_data
from sp_train.data.collate import Collator
from sp_train.data.encode import Sample
from sp_train.data.errors import BadRow
from sp_train.data.media.items import MediaItem, Recording
from sp_train.data.media.served import served_processor
from sp_train.data.media.vision import FrameSpec
from sp_train.data.records import Row
from sp_train.errors import SequenceParallelError
from sp_train.models.media.division import DividedMedia
from sp_train.models.media.lockstep import tower_owner
from sp_train.models.sharding import Sharding, sharding_of
from sp_train.validation import refuse_unknown

MEDIA = "media"  # the key of a batch's `BatchMedia`
DEFAULT_THREADS = 2


class Span(NamedTuple):
    """Where a sample lies in its batch."""

    name: str  # of its row in the data
    row: int
    tokens: range


@dataclass
class _Unread:
    """A `MediaItem`. It holds no tensor, since each would take a file descriptor on its way from a worker."""

    pixels: dict[str, tuple[tuple[int, ...], torch.dtype]]
    tables: dict[str, np.ndarray]  # its other tensors, such as its grid

    @classmethod
    def of(cls, item: MediaItem) -> "_Unread":
        # Pixels are measured with their scaling off, which leaves them whole numbers.
        kinds = {key: x.dtype if key.endswith("mask") else torch.float32 for key, x in item.tensors.items()}
        pixels = {key: (tuple(x.shape), kinds[key]) for key, x in item.tensors.items() if holds_pixels(key)}
        return cls(pixels, {key: x.numpy() for key, x in item.tensors.items() if key not in pixels})

    def tensors(self, device: str | None = "meta") -> dict[str, Tensor]:
        """With no `device`, only its tables."""
        pixels = self.pixels if device else {}
        blanks = {key: torch.ones(shape, dtype=kind, device=device) for key, (shape, kind) in pixels.items()}
        return blanks | {key: torch.from_numpy(array) for key, array in self.tables.items()}


@dataclass
class BatchMedia:
    """A batch's images, videos and audio clips, before `with_pixels`."""

    uses: list[tuple[Span, Recording]]  # in the order of their tokens
    items: dict[Recording, _Unread]
    reading: "_Reading | None" = None  # from `PixelReader.start` on
    faults: dict[Span, str] = field(default_factory=dict)  # the samples that `with_pixels` has skipped, and why


class DividedCollator:
    """Leaves the pixels out of its batches, once it has a reader for a model whose tower is divided."""

    def __init__(self, collator: Collator, threads: int = 0) -> None:
        self.collator, self.threads = collator, threads or DEFAULT_THREADS
        self._leaves_pixels_out = False

    def reader(self, model: nn.Module, broadcast: HostBroadcast | None = None) -> "PixelReader":
        """All ranks of the job call this, before the first batch is made."""
        if (sharding := sharding_of(model)) is None:
            raise SequenceParallelError("Divided reading needs a parallelized model. Call sp_train.parallelize first.")
        self._leaves_pixels_out = isinstance(sharding.adapter.media, DividedMedia)
        return PixelReader(self, sharding, broadcast or HostBroadcast(sharding.group, sharding.settings.timeout))

    def __call__(self, items: Sequence[Sequence[Row]]) -> dict[str, Any]:
        return self.collate(self.collator.samples(items)) if self._leaves_pixels_out else self.collator(items)

    def collate(self, rows: Sequence[Sequence[tuple[object, Sample]]]) -> dict[str, Any]:
        """From each row's samples, each beside the name that messages give it. The result is for a reader."""
        media = BatchMedia([], {})
        for number, samples in enumerate(rows):
            start = 0
            for name, sample in samples:
                span = Span(str(name), number, range(start, start + len(sample.input_ids)))
                for item in sample.media:
                    media.uses.append((span, item.recording))
                    media.items[item.recording] = media.items.get(item.recording) or _Unread.of(item)
                start = span.tokens.stop
        batch = self.collator.tokens([[sample for _, sample in samples] for samples in rows])
        tables = self.collator.encoder.media.join(
            [[(one.kind, media.items[one].tensors(None)) for _, one in media.uses]]
        )
        return {**batch, **tables, MEDIA: media} if media.uses else batch


def with_pixels(batch: Any) -> Any:
    """The batch with this rank's pixels, once it has read them. All ranks of the group call this together."""
    media = batch.get(MEDIA) if isinstance(batch, Mapping) else None
    if not isinstance(media, BatchMedia):
        return batch
    if media.reading is None:
        raise SequenceParallelError("This batch's pixels are not being read. Pass it to the reader's `start` first.")
    filled = {key: value for key, value in batch.items() if key != MEDIA}
    pixels, media.faults = media.reading.result()
    for span, fault in media.faults.items():
        media.reading.reader.collator.skip_or_raise(span.name, fault)
        if "labels" in filled:
            filled["labels"] = filled["labels"].clone()
            filled["labels"][span.row, span.tokens.start : span.tokens.stop] = IGNORED
    return filled | pixels


class PixelReader:
    """Serves one stream of batches on one rank."""

    def __init__(self, owner: DividedCollator, sharding: Sharding, broadcast: HostBroadcast) -> None:
        self.collator, self.threads = owner.collator, owner.threads
        self.sharding, self.broadcast = sharding, broadcast
        self._last: weakref.ref[_Reading] | None = None

    def start(self, batch: Any) -> Any:
        """Returns at once. Decoding begins when the batch before this one has been taken."""
        if MEDIA not in batch:
            return batch
        reading, last = _Reading(self, batch[MEDIA]), self._last and self._last()
        if last and not last.was_taken:
            last.following = reading
        else:
            reading.start()
        self._last = weakref.ref(reading)
        return {**batch, MEDIA: replace(batch[MEDIA], reading=reading)}

    def batches(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Each batch with its pixels, while the next one is decoded."""
        started = map(self.start, batches)
        batch = next(started, None)
        while batch is not None:
            following = next(started, None)
            yield with_pixels(batch)
            batch = following

    def split(self, batch: Any) -> tuple[Any, None]:
        """As a loader's `Splitter`: every rank gets the whole batch, which has no pixels."""
        return batch, None

    def join(self, common: Any, own: None) -> Any:
        return self.start(common)


@dataclass
class _Task:
    """A recording for this rank to read."""

    recording: Recording
    picks: dict[int, int] = field(default_factory=dict)  # for a piece of the batch, which of the recording's it is
    spans: set[Span] = field(default_factory=set)  # the samples that need it


Read = tuple[dict[int, Piece], dict[Span, str]]  # pieces by their index, and the faults of samples


class _Reading:
    """One batch's pixels on one rank."""

    def __init__(self, reader: PixelReader, media: BatchMedia) -> None:
        self.reader, self._media = reader, media
        self.following: _Reading | None = None
        self.was_taken = False
        self._runs: list[Future[Read]] | None = None
        self._unwanted = threading.Event()
        weakref.finalize(self, self._unwanted.set)
        towers = reader.sharding.adapter.media
        self._division: Division | None = None  # with None, every rank reads everything
        self._tasks: list[_Task] = []
        if isinstance(towers, DividedMedia) and towers.divides_tower:
            self._division, self._tasks = self._divide(towers)

    def _divide(self, towers: DividedMedia) -> tuple[Division, list[_Task]]:
        sharding, media = self.reader.sharding, self._media
        backbone, rank = tower_owner(sharding.parts), sharding.group.rank
        pieces = {one: towers.pieces(backbone, item.tensors()) for one, item in media.items.items()}
        sources = {recording: list(_sources(recording, own)) for recording, own in pieces.items()}
        numbers = {recording: number for number, recording in enumerate(sources)}
        found = [(source, span, numbers[one]) for span, one in media.uses for source in sources[one]]
        found.sort(key=lambda entry: MODALITIES.index(entry[0].piece.modality))
        identities = [(number, source.number) for source, _, number in found]
        division = towers.divide([source.piece for source, *_ in found], sharding, identities)

        own, tasks = set(division.encoded_by(rank)), dict[Recording, _Task]()
        for (source, span, _), original in zip(found, division.originals, strict=True):
            if original in own:
                task = tasks.setdefault(source.part, _Task(source.part))
                task.picks[original] = source.pick
                task.spans.add(span)
        return division, list(tasks.values())

    def start(self) -> None:
        """Gives each thread an unbroken run of each kind's tasks, which it decodes with one seek."""
        if self._runs is not None:
            return
        count = self.reader.threads
        kinds = [[task for task in self._tasks if task.recording.kind == kind] for kind in MODALITIES]
        runs = (own[len(own) * n // count : len(own) * (n + 1) // count] for own in kinds for n in range(count))
        self._runs = [_decoders(count).submit(_read, self.reader, run, self._unwanted) for run in runs if run]

    def result(self) -> tuple[dict[str, Any], dict[Span, str]]:
        """The batch's pixel entries, and the group's faults."""
        self.start()
        if self.following is not None:
            self.following.start()
        # The Trainer keeps the batch, and so this object, until the step ends. The pixels go with the result alone.
        runs, self._runs, self.following, self.was_taken = self._runs or [], None, None, True
        pieces: dict[int, Piece] = {}
        entries: dict[str, Any] = {}

        def wait() -> dict[Span, str]:
            faults: dict[Span, str] = {}
            if self._division is None:
                entries.update(_read_whole(self.reader, self._media, faults))
            for run in runs:
                pieces.update(run.result()[0])
                faults |= run.result()[1]
            return faults

        everyone = on_every_rank(wait, self.reader.broadcast.handle) if self.reader.broadcast.handle else [wait()]
        faults = {span: fault for own in everyone for span, fault in own.items()}
        return entries if self._division is None else self._stand_ins(self._division, pieces), faults

    def _stand_ins(self, division: Division, pieces: dict[int, Piece]) -> dict[str, Any]:
        own = {}
        for index in division.encoded_by(self.reader.sharding.group.rank):
            outline = division.outlines[index]
            # A piece that could not be read belongs only to samples that lose their labels.
            own[index] = replace(pieces.get(index) or outline.blank(), detail=outline.detail)
        share, whole = PixelShare(division, own), cache(partial(_read_whole, self.reader, self._media, {}))
        keys = frozenset(key for item in self._media.items.values() for key in item.pixels)
        like = torch.empty(0, device="meta")
        return {key: DividedPixels(share, keys, like, partial(lambda key: whole()[key], key)) for key in keys}


@cache
def _decoders(threads: int) -> ThreadPoolExecutor:
    """Threads, since decoding and resizing release the GIL, and pixels then need no shared memory and no copy.

    All readers share them. glibc gives each new thread another arena, and each arena would keep a batch's freed pixels.
    """
    # As in torch's own pinning thread, the number of threads for an operator is set for that thread alone.
    return ThreadPoolExecutor(threads, "sp_train-media", initializer=torch.set_num_threads, initargs=(1,))


class _Source(NamedTuple):
    piece: Piece
    number: int  # among those of its item
    part: Recording  # the shortest one that gives it
    pick: int  # which of that part's pieces it is


def _sources(recording: Recording, pieces: list[Piece]) -> Iterator[_Source]:
    for number, piece in enumerate(pieces):
        if recording.kind == "audio":
            yield _Source(piece, number, recording.frames_from(piece.start, len(piece.pixels)), 0)
        elif isinstance(recording, FrameSpec) and recording.run:
            # A run of frames may give several pieces, as tiles, or a piece may pool several runs.
            runs = math.ceil(len(recording.frames) / recording.run)
            parts = math.gcd(runs, len(pieces))
            frames, (part, pick) = recording.run * runs // parts, divmod(number, len(pieces) // parts)
            yield _Source(piece, number, recording.frames_from(part * frames, frames), pick)
        else:
            yield _Source(piece, number, recording, number)


def _read(reader: PixelReader, tasks: list[_Task], unwanted: threading.Event) -> Read:
    media, sharding = reader.collator.encoder.media, reader.sharding
    towers, results = sharding.adapter.media, None
    assert isinstance(towers, DividedMedia)
    pieces: dict[int, Piece] = {}
    faults: dict[Span, str] = {}
    for number, task in enumerate(tasks):
        if unwanted.is_set():
            break
        results = results or media.read([later.recording for later in tasks[number:]])
        try:
            tensors = next(results)
        except BadRow as error:
            faults |= dict.fromkeys(task.spans, str(error))
            results = None
            continue
        if media.audio and task.recording.kind == "audio":  # taken for a clip, the stretch might be cut again
            found = [Piece("audio", media.audio.frames(tensors))]
        else:
            found = replace(towers, whole_tower=False).pieces(tower_owner(sharding.parts), tensors)
        pieces |= {index: found[pick] for index, pick in task.picks.items()}
    return pieces, faults


def _read_whole(reader: PixelReader, media: BatchMedia, faults: dict[Span, str]) -> dict[str, Any]:
    """For a tower that every rank runs on the whole batch, and for code that uses the pixels as a tensor."""
    files, read = reader.collator.encoder.media, {}
    for recording, item in media.items.items():
        try:
            (read[recording],) = files.read([recording])
        except BadRow as error:
            faults |= {span: str(error) for span, used in media.uses if used == recording}
            read[recording] = item.tensors("cpu")
    rows = range(1 + max(span.row for span, _ in media.uses))
    return files.join([[(one.kind, read[one]) for span, one in media.uses if span.row == row] for row in rows])


@dataclass(frozen=True)
class Data:
    dataset: Any
    collator: DividedCollator
    processor: Any  # carries the media options: save it beside the model
    summary: object  # its `str` is one line about the rows and their tokens


def read_data(source: Any, processor: Any, *, threads: int = 0, seed: int = 0, **options: Any) -> Data:
    """Checks and indexes a data set as `sp-train finetune` does, for a Trainer of your own. Every rank calls this.

    Args:
        source: A file, pattern, folder or name on the hub, or a list of them.
        processor: The model's processor, or its tokenizer.
        threads: How many threads decode media on each rank.
        seed: For the order of a stream.
        options: The keys of a recipe's `data:` section, such as `max_length`, `pack`, `fps` and `max_frames`.
    """
    refuse_unknown(options, DataOptions.__dataclass_fields__, "read_data")
    data = prepare_data(source, processor, chosen := DataOptions(**options), seed=seed)
    return Data(
        data.dataset, DividedCollator(data.collator, threads), served_processor(processor, chosen), data.summary
    )
