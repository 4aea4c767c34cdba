"""Divided reading: each rank decodes and preprocesses only the images, frames and audio that it will encode.

    DividedCollator      lists a batch's media as `batch["media"]`: see collator.py
    PixelReader.start    divides them, alike on every rank, and has threads decode this rank's, one batch ahead
    with_pixels          waits for those threads, and puts this rank's `PixelShare` under the model's pixel keys

The Trainer collects all of a step's micro-batches before it runs the first. They hold no pixels until their turn.
"""

import math
import threading
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from sp_train.batch.media import MODALITIES, DividedPixels, Division, Piece, PixelShare
from sp_train.batch.unpadded import IGNORED
from sp_train.comm.broadcast import HostBroadcast
from sp_train.comm.failures import on_every_rank
from sp_train.data.errors import BadRow
from sp_train.data.media.audio import FRAMES, AudioClip
from sp_train.data.media.items import Recording
from sp_train.data.media.reader import MediaReader
from sp_train.data.media.vision import FrameSpec
from sp_train.errors import SequenceParallelError
from sp_train.models.media.audio import OwnFrames
from sp_train.models.media.division import DividedMedia
from sp_train.models.media.lockstep import tower_owner
from sp_train.models.sharding import Sharding, sharding_of
from sp_train.trainers.collator import DEFAULT_THREADS, MEDIA, BatchMedia, DividedCollator, SampleSpan

Faults = dict[SampleSpan, str]


class PixelReader:
    """Serves one stream of batches on one rank. All ranks of the job make it together, before the first batch."""

    def __init__(self, collator: DividedCollator, model: nn.Module) -> None:
        if (sharding := sharding_of(model)) is None:
            raise SequenceParallelError("Divided reading needs a parallelized model. Call sp_train.parallelize first.")
        collator.has_reader = True
        self.collator, self.threads = collator.collator, collator.threads or DEFAULT_THREADS
        self.sharding, self.broadcast = sharding, HostBroadcast(sharding.group, sharding.settings.timeout)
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
        return {**batch, MEDIA: replace(batch[MEDIA], take=reading.take)}


def with_pixels(batch: Any, stand_ins: bool = False) -> Any:
    """The batch with this rank's pixels, once it has read them. All ranks of the group call this together.

    With `stand_ins`, a user's code can also use the pixels as tensors, which are then read whole.
    """
    media = batch.get(MEDIA) if isinstance(batch, Mapping) else None
    if not isinstance(media, BatchMedia):
        return batch
    if media.take is None:
        raise SequenceParallelError("This batch's pixels are not being read. Pass it to the reader's `start` first.")
    return media.take(batch, stand_ins)


@dataclass
class _Task:
    """A recording for this rank to read."""

    recording: Recording
    picks: dict[int, int] = field(default_factory=dict)  # for a piece of the batch, which of the recording's it is
    spans: set[SampleSpan] = field(default_factory=set)  # the samples that need it


class _Reading:
    """One batch's pixels on one rank."""

    def __init__(self, reader: PixelReader, media: BatchMedia) -> None:
        self._reader, self._media, self._files = reader, media, reader.collator.encoder.media
        self.following: _Reading | None = None
        self.was_taken = False
        self._runs: list[Future[tuple[dict[Any, Any], Faults]]] | None = None
        self._unwanted = threading.Event()
        weakref.finalize(self, self._unwanted.set)
        self._towers = _divided_towers(reader.sharding)  # with None, every rank reads everything
        if self._towers:
            self._division, self._tasks = _divide(self._towers, reader.sharding, media)

    def start(self) -> None:
        """Gives each thread an unbroken run of each kind's tasks, which it decodes with one seek."""
        if self._runs is not None:
            return
        count = self._reader.threads
        if self._towers is None:
            self._runs = [_decoders(count).submit(_read_whole, self._files, self._media)]
            return
        cut = partial(self._towers.pieces, tower_owner(self._reader.sharding.parts))
        kinds = [[task for task in self._tasks if task.recording.kind == kind] for kind in MODALITIES]
        runs = (own[len(own) * n // count : len(own) * (n + 1) // count] for own in kinds for n in range(count))
        self._runs = [_decoders(count).submit(_read, self._files, cut, run, self._unwanted) for run in runs if run]

    def take(self, batch: Mapping[str, Any], stand_ins: bool) -> dict[str, Any]:
        self._reader.sharding.notice_changes()
        if self._towers and not _divided_towers(self._reader.sharding):  # the user has changed the tower since
            self._towers = self._runs = None
        read, batch[MEDIA].faults = self._wait()
        filled = {key: value for key, value in batch.items() if key != MEDIA}
        for span, fault in batch[MEDIA].faults.items():
            self._reader.collator.skip_or_raise(span.name, fault)
            if "labels" in filled:
                filled["labels"] = filled["labels"].clone()
                filled["labels"][span.row, span.tokens.start : span.tokens.stop] = IGNORED
        if self._towers is None:
            return filled | read
        share = self._share(read)
        if not stand_ins:
            return filled | dict.fromkeys(share.keys, share)
        whole, like = cache(partial(_read_whole, self._files, self._media)), torch.empty(0, device="meta")
        return filled | {
            key: DividedPixels(share, like, partial(lambda key: whole()[0][key], key)) for key in share.keys
        }

    def _wait(self) -> tuple[dict[Any, Any], Faults]:
        """What this rank's threads have read, and the group's faults."""
        self.start()
        if self.following is not None:
            self.following.start()
        # The Trainer keeps the batch, and so this object, until the step ends. The pixels go with the result alone.
        runs, self._runs, self.following, self.was_taken = self._runs or [], None, None, True

        def own_faults() -> Faults:
            return {span: fault for run in runs for span, fault in run.result()[1].items()}

        ranks = self._reader.broadcast.handle
        everyone = on_every_rank(own_faults, ranks) if ranks else [own_faults()]
        read = {key: value for run in runs for key, value in run.result()[0].items()}
        return read, {span: fault for own in everyone for span, fault in own.items()}

    def _share(self, pieces: dict[int, Piece]) -> PixelShare:
        own = {}
        for index in self._division.encoded_by(self._reader.sharding.group.rank):
            outline = self._division.outlines[index]
            # A piece that could not be read belongs only to samples that lose their labels.
            own[index] = replace(pieces.get(index) or outline.blank(), detail=outline.detail)
        return PixelShare(self._division, own, [key for item in self._media.items.values() for key in item.pixels])


def _divided_towers(sharding: Sharding) -> DividedMedia | None:
    towers = sharding.adapter.media
    return towers if isinstance(towers, DividedMedia) and towers.divides_tower else None


def _divide(towers: DividedMedia, sharding: Sharding, media: BatchMedia) -> tuple[Division, list[_Task]]:
    """Which rank encodes which piece, and what this rank has to read for that."""
    backbone = tower_owner(sharding.parts)
    pieces = {one: towers.pieces(backbone, item.blank_tensors("meta")) for one, item in media.items.items()}
    sources = {recording: list(_sources(recording, own)) for recording, own in pieces.items()}
    numbers = {recording: number for number, recording in enumerate(sources)}
    found = [(source, span, numbers[one]) for span, one in media.uses for source in sources[one]]
    found.sort(key=lambda entry: MODALITIES.index(entry[0].piece.modality))
    identities = [(number, source.number) for source, _, number in found]
    division = towers.divide([source.piece for source, *_ in found], sharding, identities)

    own, tasks = set(division.encoded_by(sharding.group.rank)), dict[Recording, _Task]()
    for (source, span, _), original in zip(found, division.originals, strict=True):
        if original in own:
            task = tasks.setdefault(source.part, _Task(source.part))
            task.picks[original] = source.pick
            task.spans.add(span)
    return division, list(tasks.values())


class _Source(NamedTuple):
    piece: Piece
    number: int  # among those of its item
    part: Recording  # the shortest one that gives it
    pick: int  # which of that part's pieces it is


def _sources(recording: Recording, pieces: list[Piece]) -> Iterator[_Source]:
    for number, piece in enumerate(pieces):
        if isinstance(piece.detail, OwnFrames):
            yield _Source(piece, number, recording.frames_from(piece.start, len(piece.pixels)), 0)
        elif isinstance(recording, AudioClip) and recording.window:
            yield _Source(piece, number, recording.row(number), 0)
        elif isinstance(recording, FrameSpec) and recording.run:
            # A run of frames may give several pieces, as tiles, or a piece may pool several runs.
            runs = math.ceil(len(recording.frames) / recording.run)
            parts = math.gcd(runs, len(pieces))
            frames, (part, pick) = recording.run * runs // parts, divmod(number, len(pieces) // parts)
            yield _Source(piece, number, recording.frames_from(part * frames, frames), pick)
        else:
            yield _Source(piece, number, recording, number)


@cache
def _decoders(threads: int) -> ThreadPoolExecutor:
    """Threads, since decoding and resizing release the GIL, and pixels then need no shared memory and no copy.

    All readers share them. glibc gives each new thread another arena, and each arena would keep a batch's freed pixels.
    """
    # As in torch's own pinning thread, the number of threads for an operator is set for that thread alone.
    return ThreadPoolExecutor(threads, "sp_train-media", initializer=torch.set_num_threads, initargs=(1,))


def _read(
    files: MediaReader, cut: partial[list[Piece]], tasks: list[_Task], unwanted: threading.Event
) -> tuple[dict[int, Piece], Faults]:
    """The pieces by their index. `cut` makes pieces of the processor's tensors."""
    pieces: dict[int, Piece] = {}
    faults: Faults = {}
    results = None
    for number, task in enumerate(tasks):
        if unwanted.is_set():
            break
        results = results or files.read([later.recording for later in tasks[number:]])
        try:
            tensors = next(results)
        except BadRow as error:
            faults |= dict.fromkeys(task.spans, str(error))
            results = None
            continue
        found = [Piece("audio", tensors[FRAMES])] if FRAMES in tensors else cut(tensors)
        pieces |= {index: found[pick] for index, pick in task.picks.items()}
    return pieces, faults


def _read_whole(files: MediaReader, media: BatchMedia) -> tuple[dict[str, Any], Faults]:
    """The processor's tensors for the whole batch."""
    read, faults = {}, Faults()
    for recording, item in media.items.items():
        try:
            (read[recording],) = files.read([recording])
        except BadRow as error:
            faults |= {span: str(error) for span, used in media.uses if used == recording}
            read[recording] = item.blank_tensors("cpu")
    rows = range(1 + max(span.row for span, _ in media.uses))
    by_row = [[(one.kind, read[one]) for span, one in media.uses if span.row == row] for row in rows]
    return files.join(by_row), faults
