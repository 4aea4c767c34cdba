"""Data sets for the stock Trainer. An item is the list of rows that the collator turns into one row of a batch."""

import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from sp_train.comm.failures import on_every_rank, on_first_rank
from sp_train.data import cache, order
from sp_train.data.check import Verdict, check_rows, require_same_data
from sp_train.data.collate import Collator
from sp_train.data.encode import SampleEncoder
from sp_train.data.errors import DataError
from sp_train.data.fingerprint import data_digest
from sp_train.data.formats.text_file import TextFile
from sp_train.data.index import Index, find_or_build
from sp_train.data.options import DataOptions
from sp_train.data.processor import template_source
from sp_train.data.records import MediaVersion, Part, Place, Row, Source
from sp_train.data.report import Counts, Summary, is_first_rank, some_of
from sp_train.data.sources import Names, all_rows, open_sources

logger = logging.getLogger(__name__)

STREAMED_ROWS_CHECKED = 64
STREAMED_PREFIXES_OPEN = 1024  # videos or documents whose further rows a stream waits for


class IndexedRows(Dataset[list[Row]]):
    def __init__(self, sources: list[Source], index: Index) -> None:
        self._sources, self._samples, self._bounds = sources, index.samples, index.bounds

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> list[Row]:
        rows = []
        for sample in self._samples_of(index):
            source, place = self._sources[sample["source"]], Place(*sample["place"].tolist())
            part, media = Part(*sample["part"].tolist()), MediaVersion(*sample["media"].tolist())
            rows.append(Row(source, place, partial(source.read, place), part, media=media))
        return rows

    @cached_property
    def lengths(self) -> np.ndarray:
        """[items]: the tokens of each item. A prefix that samples share counts for each of them."""
        return np.add.reduceat(np.asarray(self._samples["tokens"]), self._bounds[:-1])

    def sample_lengths(self, index: int) -> list[int]:
        """The tokens of each sample in an item. The two sides of a preference pair count as one."""
        return self._samples_of(index)["tokens"].tolist()

    def _samples_of(self, index: int) -> np.ndarray:
        item = range(len(self))[index]
        return self._samples[self._bounds[item] : self._bounds[item + 1]]


class StreamedRows(IterableDataset[list[Row]]):
    """The order follows from the seed and the epoch alone, so a run resumes by skipping what it has trained on."""

    def __init__(self, named: list[list[Source]], encoder: SampleEncoder, seed: int) -> None:
        self._named, self._encoder = named, encoder
        self._seed, self._epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[list[Row]]:
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        options, summary = self._encoder.options, Summary()
        draw = random.Random(f"{self._seed} {self._epoch}")
        sources = list(itertools.chain(*self._named))
        mixed = self._named if options.source_weights or options.repeats else [sources]
        bundles = order.mix([partial(self._read, group, summary, draw) for group in mixed], options)
        if options.shuffle_buffer:
            bundles = order.shuffle(bundles, options.shuffle_buffer, draw)
        yield from itertools.islice(order.to_items(bundles, options.pack), first, None, step)
        summary.require_samples(_name(sources))
        if first == 0:
            _report(f"{_name(sources)}, read to its end", summary)

    def _read(self, sources: list[Source], summary: Summary, draw: random.Random) -> Iterator[order.Bundle[Row]]:
        options = self._encoder.options
        if options.shuffle_buffer:
            sources = draw.sample(sources, len(sources))
        checked = check_rows(all_rows(sources), self._encoder, summary, shared=False)
        by_row = (order.bundles(verdict, partial(_part_of, row, verdict), options) for row, verdict in checked)
        return order.group(itertools.chain.from_iterable(by_row), options, STREAMED_PREFIXES_OPEN)


@dataclass(frozen=True)
class PreparedData:
    dataset: IndexedRows | StreamedRows
    collator: Collator
    summary: Summary  # when streaming, of the first rows only
    fingerprints: dict[str, str]  # of what a resumed run must find unchanged; not of paths or options
    new_token_ids: list[int]  # of the tokens that the options bring, whose embeddings have yet to be learnt
    end_token_ids: list[int]  # that end an answer, and so should end generation; none if the data is plain text

    @property
    def fingerprint(self) -> str:
        return self.fingerprints["data contents"]

    @property
    def collates_cheaply(self) -> bool:
        """Whether a batch's tokens follow from its rows, and from the headers and indexes of files at hand."""
        encoder = self.collator.encoder
        if encoder.options.allow_remote or encoder.options.streaming:
            return False
        return not (self.summary.videos and encoder.media.vision.traits.counts_by_content)


def prepare_data(
    source: Names,
    processor: Any,
    options: DataOptions | None = None,
    *,
    seed: int = 0,
    shares_prefixes: bool = True,
    splits: Sequence[str] = ("train",),
) -> PreparedData:
    """Checks the rows and indexes them. When `torch.distributed` is up, every rank has to call this.

    Args:
        source: A file, pattern, folder or name on the hub, or a list of them.
        processor: A processor or a tokenizer. It gets the options' tokens and chat template in place, so that saving
            it saves them.
        options: How rows become samples.
        seed: For the shuffle of a stream.
        shares_prefixes: Whether the model will compute a shared prefix once. If not, no rows are grouped by prefix.
        splits: Without `options.split`, the first of these that a source has is read.
    """
    options = options or DataOptions()
    if options.group_by_prefix and not shares_prefixes:
        options = replace(options, group_by_prefix=None)
        if is_first_rank():
            logger.warning("--group-by-prefix is left out, since this run cannot compute a shared prefix once.")
    opened: list[Any] = []

    def open_all() -> list[int]:
        opened.extend([open_sources(source, options, splits), SampleEncoder(processor, options)])
        return [file.stat().st_size for group in opened[0] for source in group for file in source.files]

    require_same_data(on_every_rank(open_all))
    named, encoder = opened
    sources = list(itertools.chain(*named))
    name, contents = _name(sources), [on_first_rank(lambda: data_digest(sources))]
    fingerprints = {"chat template": cache.digest(template_source(processor))}
    dataset: IndexedRows | StreamedRows

    if options.streaming:
        summary = Summary()
        for group in named:
            head = itertools.islice(all_rows(group), STREAMED_ROWS_CHECKED)
            for _ in check_rows(head, encoder, summary, shared=True):
                pass
        if summary.dropped + summary.bad < STREAMED_ROWS_CHECKED:  # else there may be samples further on
            summary.require_samples(name)
        dataset, name = StreamedRows(named, encoder, seed), f"{name}, first rows"
    else:
        index = find_or_build(named, encoder, contents[0])
        on_first_rank(lambda: [file.unpacked() for file in sources if isinstance(file, TextFile)])
        dataset, summary = IndexedRows(sources, index), index.summary
        contents.append(index.media_ends_digest)
        fingerprints["media contents"] = index.media_digest
        summary.require_samples(name)
        if not len(dataset):
            raise DataError(f"--repeats leaves none of the {summary.samples:,} sample(s) of {name}. Raise it.")
        if options.source_weights or options.repeats:
            name += f" (mixed into epochs of {len(index.samples):,} samples)"
    _report(name, summary)
    fingerprints["data contents"] = cache.digest(contents)
    end_token_ids = encoder.end_token_ids() if summary.conversations else []
    return PreparedData(dataset, Collator(encoder), summary, fingerprints, encoder.new_token_ids, end_token_ids)


def _part_of(row: Row, verdict: Verdict, counts: Counts) -> Row:
    return row._replace(part=counts.part, media=verdict.version)


def _report(name: str, summary: Summary) -> None:
    if not is_first_rank():
        return
    logger.info("%s: %s", name, summary)
    for warning in summary.warnings():
        logger.warning("%s: %s", name, warning)


def _name(sources: list[Source]) -> str:
    return some_of([source.name for source in sources], most=3)
