"""Makes a batch's ids, labels and grids from its files' headers and indexes, and lists its media without reading them.

reading.py then has each rank decode its own part of that list.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sp_train.batch.media import holds_pixels
from sp_train.data import DataOptions, prepare_data
from sp_train.data.collate import Collator
from sp_train.data.encode import Sample
from sp_train.data.media.items import MediaItem, Recording
from sp_train.data.media.served import served_processor
from sp_train.data.records import Row
from sp_train.validation import refuse_unknown

MEDIA = "media"  # the key of a batch's `BatchMedia`
DEFAULT_THREADS = 2


class SampleSpan(NamedTuple):
    """Where a sample lies in its batch."""

    name: str  # of its row in the data
    row: int
    tokens: range


@dataclass
class ListedItem:
    """A `MediaItem`. It holds no tensor, since each would take a file descriptor on its way from a worker."""

    pixels: dict[str, tuple[tuple[int, ...], torch.dtype]]
    tables: dict[str, np.ndarray]  # its other tensors, such as its grid

    @classmethod
    def of(cls, item: MediaItem) -> "ListedItem":
        # Pixels are measured with their scaling off, which leaves them whole numbers.
        kinds = {key: x.dtype if key.endswith("mask") else torch.float32 for key, x in item.tensors.items()}
        pixels = {key: (tuple(x.shape), kinds[key]) for key, x in item.tensors.items() if holds_pixels(key)}
        return cls(pixels, {key: x.numpy() for key, x in item.tensors.items() if key not in pixels})

    def table_tensors(self) -> dict[str, Tensor]:
        return {key: torch.from_numpy(array) for key, array in self.tables.items()}

    def blank_tensors(self, device: str) -> dict[str, Tensor]:
        """Its tables, and pixels that are all 1."""
        blanks = {key: torch.ones(shape, dtype=kind, device=device) for key, (shape, kind) in self.pixels.items()}
        return blanks | self.table_tensors()


@dataclass
class BatchMedia:
    """A batch's images, videos and audio clips, from the collator until the batch's turn comes."""

    uses: list[tuple[SampleSpan, Recording]]  # in the order of their tokens
    items: dict[Recording, ListedItem]
    take: Callable[..., dict[str, Any]] | None = None  # set by the reader: puts the pixels in its place in the batch
    faults: dict[SampleSpan, str] = field(default_factory=dict)  # of the samples that were skipped then


@dataclass
class DividedCollator:
    collator: Collator
    threads: int = 0  # that decode on each rank; with 0, `DEFAULT_THREADS`
    has_reader: bool = False  # without one, as under a Trainer whose model is not parallelized, it reads the pixels

    def __call__(self, items: Sequence[Sequence[Row]]) -> dict[str, Any]:
        return self.collate(self.collator.samples(items)) if self.has_reader else self.collator(items)

    def collate(self, rows: Sequence[Sequence[tuple[object, Sample]]]) -> dict[str, Any]:
        """From each row's samples, each beside the name that messages give it."""
        media = BatchMedia([], {})
        for number, samples in enumerate(rows):
            start = 0
            for name, sample in samples:
                span = SampleSpan(str(name), number, range(start, start + len(sample.input_ids)))
                for item in sample.media:
                    media.uses.append((span, item.recording))
                    media.items[item.recording] = media.items.get(item.recording) or ListedItem.of(item)
                start = span.tokens.stop
        batch = self.collator.tokens([[sample for _, sample in samples] for samples in rows])
        tables = [(recording.kind, media.items[recording].table_tensors()) for _, recording in media.uses]
        return {**batch, **self.collator.encoder.media.join([tables]), MEDIA: media} if media.uses else batch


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
