"""Data sets for the stock Trainer. An item is the list of rows that the collator turns into one row of a batch."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from tqdm import tqdm

from sp_train.comm.failures import on_every_rank
from sp_train.data.check import Summary, usable_rows
from sp_train.data.collate import Collator
from sp_train.data.encode import SampleEncoder
from sp_train.data.errors import DataError
from sp_train.data.options import DataOptions
from sp_train.data.packing import pack
from sp_train.data.records import Records
from sp_train.data.rows import Place, Row, Source
from sp_train.data.sources import Names, all_rows, open_sources

logger = logging.getLogger(__name__)

STREAMED_ROWS_CHECKED = 64


class IndexedRows(Dataset[list[Row]]):
    def __init__(self, sources: list[Source], items: Iterable[list[Row]]) -> None:
        self._sources = sources
        self._rows = Records(1 + len(Place._fields))  # source, place
        self._items = Records(2)  # a range of self._rows
        numbers = {id(source): number for number, source in enumerate(sources)}
        for item in items:
            self._items.append(len(self._rows), len(self._rows) + len(item))
            for row in item:
                self._rows.append(numbers[id(row.source)], *row.place)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> list[Row]:
        records = (self._rows[at] for at in range(*self._items[index]))
        places = ((self._sources[record[0]], Place(*record[1:])) for record in records)
        return [Row(source, place, partial(source.read, place)) for source, place in places]


class StreamedRows(IterableDataset[list[Row]]):
    def __init__(self, sources: list[Source], encoder: SampleEncoder) -> None:
        self._sources, self._encoder = sources, encoder

    def __iter__(self) -> Iterator[list[Row]]:
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        summary = Summary()
        rows = usable_rows(all_rows(self._sources), self._encoder, summary, shared=False)
        yield from itertools.islice(pack(rows, self._encoder.options.pack), first, None, step)
        summary.require_samples(_name(self._sources))
        if first == 0:
            logger.info("%s, read to its end: %s", _name(self._sources), summary)


@dataclass(frozen=True)
class PreparedData:
    dataset: IndexedRows | StreamedRows
    collator: Collator
    summary: Summary  # when streaming, of the first rows only


def load_processor(model: str, *, trust_remote_code: bool = False) -> Any:
    """The model's processor, or its tokenizer if it takes only text."""
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(os.path.expanduser(model), trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError) as error:
        raise DataError(f"The processor or tokenizer of {model} cannot be loaded: {error}") from error


def prepare_data(source: Names, processor: Any, options: DataOptions | None = None) -> PreparedData:
    """Checks the rows and indexes them. When `torch.distributed` is up, every rank has to call this."""
    options = options or DataOptions()
    opened: list[Any] = []
    on_every_rank(lambda: opened.extend([open_sources(source, options), SampleEncoder(processor, options)]))
    sources, encoder = opened
    name, summary = _name(sources), Summary()
    speaks = not dist.is_initialized() or dist.get_rank() == 0
    dataset: IndexedRows | StreamedRows

    if options.streaming:
        head = itertools.islice(all_rows(sources), STREAMED_ROWS_CHECKED)
        for _ in usable_rows(head, encoder, summary, shared=True):
            pass
        if summary.samples + summary.dropped + summary.bad < STREAMED_ROWS_CHECKED:  # that was all of it
            summary.require_samples(name)
        dataset, name = StreamedRows(sources, encoder), f"{name}, first rows"
    else:
        if not options.skip_bad_rows:  # most faults need no decoding, so one in the last row is also found quickly
            for _ in usable_rows(all_rows(sources), encoder, Summary(), shared=True, effort="skim"):
                pass
        rows = tqdm(all_rows(sources), "checking", unit=" rows", delay=5, mininterval=5, disable=not speaks)
        dataset = IndexedRows(sources, pack(usable_rows(rows, encoder, summary, shared=True), options.pack))
        summary.require_samples(name)
        summary.packed_rows = len(dataset) if options.pack else 0
    if speaks:
        logger.info("%s: %s", name, summary)
    return PreparedData(dataset, Collator(encoder), summary)


def _name(sources: list[Source]) -> str:
    names = [source.name for source in sources]
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"
