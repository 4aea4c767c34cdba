"""Where each item's samples are. The check before a run builds this index, and the next start finds it on disk."""

import io
import itertools
import json
import logging
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from sp_train.comm.failures import on_first_rank
from sp_train.data import cache, fingerprint, order
from sp_train.data.check import check_rows
from sp_train.data.encode import SampleEncoder
from sp_train.data.records import MediaVersion, Part, Place, Row, Source
from sp_train.data.report import Counts, Summary, is_first_rank
from sp_train.data.sources import all_rows

logger = logging.getLogger(__name__)

SAMPLE = np.dtype(
    [
        ("source", "i8"),
        ("place", "i8", len(Place._fields)),
        ("part", "i8", len(Part._fields)),
        ("tokens", "i8"),
        ("media", "i8", len(MediaVersion._fields)),
    ]
)
Record = tuple[int, Place, Part, int, MediaVersion]  # one SAMPLE


@dataclass(frozen=True)
class Index:
    samples: np.ndarray  # [samples] of SAMPLE, item after item
    bounds: np.ndarray  # [items + 1]: where each item starts in `samples`
    summary: Summary
    media_digest: str  # of the whole contents of all media files
    media_ends_digest: str


def find_or_build(named: list[list[Source]], encoder: SampleEncoder, data_digest: str) -> Index:
    """Every rank calls this and gets the same index. Only rank 0 uses the cache, so nodes need not share it."""
    sources = list(itertools.chain(*named))
    finders = [encoder.finder(source) for source in sources]

    def entry() -> Path:
        layout = [[(type(source), source.name, encoder.finder(source).folders) for source in group] for group in named]
        options = asdict(encoder.options)
        return cache.entry("checks", [data_digest, layout, options, fingerprint.encoder_digest(encoder.processor)])

    def find() -> tuple[Path, Index | None]:
        path = entry()
        try:
            with np.load(path) as saved:
                about = json.loads(saved["about"].tobytes())
                if about["stamps"] != fingerprint.media_stamps(about["media"], finders):
                    return path, None
                logger.info("The data, its media, the processor and the options are those of an earlier check.")
                return path, Index(saved["samples"], saved["bounds"], Summary(**about["summary"]), *about["digests"])
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):  # there is none, or it is damaged
            return path, None

    def keep() -> list[str]:
        digests = [cache.digest(contents), fingerprint.media_ends_digest(media, finders)]
        stamps = fingerprint.media_stamps(media, finders)
        if not (summary.bad and encoder.options.allow_remote):  # a server may answer next time
            about = json.dumps({"media": media, "stamps": stamps, "digests": digests, "summary": vars(summary)})
            content = io.BytesIO()
            np.savez(content, samples=samples, bounds=bounds, about=np.frombuffer(about.encode(), np.uint8))
            cache.keep(path, content.getvalue())
        return digests

    path, index = on_first_rank(find)
    if index is None:
        samples, bounds, summary, media, contents = _build(named, encoder)
        index = Index(samples, bounds, summary, *on_first_rank(keep))
    return replace(index, samples=_on_disk(index.samples), bounds=_on_disk(index.bounds))


def _build(
    named: list[list[Source]], encoder: SampleEncoder
) -> tuple[np.ndarray, np.ndarray, Summary, list[fingerprint.MediaName], list[int]]:
    """The samples, their bounds and summary, the media that the rows name, and the digest of each row's media."""
    options, summary = encoder.options, Summary()
    sources = list(itertools.chain(*named))
    numbers = {id(source): number for number, source in enumerate(sources)}
    media: dict[fingerprint.MediaName, None] = {}
    sizes, contents = [0], []

    def record(row: Row, version: MediaVersion, counts: Counts) -> Record:
        return numbers[id(row.source)], row.place, counts.part, counts.tokens, version

    def bundles(sources: list[Source]) -> Iterator[order.Bundle[Record]]:
        rows = tqdm(all_rows(sources), "checking", unit=" rows", delay=5, mininterval=5, disable=not is_first_rank())
        for row, verdict in check_rows(rows, encoder, summary, shared=True):
            media.update(dict.fromkeys((numbers[id(row.source)], path) for path in verdict.media))
            if verdict.version.contents:
                contents.append(verdict.version.contents)
            yield from order.bundles(verdict, partial(record, row, verdict.version), options)

    def records(epoch: Iterator[order.Bundle[Record]]) -> Iterator[Record]:
        for item in order.to_items(epoch, options.pack):
            sizes.append(len(item))
            yield from item

    if not options.skip_bad_rows:  # most faults need no decoding, so one in the last row is also found quickly
        for _ in check_rows(all_rows(sources), encoder, Summary(), shared=True, effort="skim"):
            pass
    if options.source_weights or options.repeats:  # a source is checked once, however often it is taken
        epoch = order.mix([list(order.group(bundles(group), options)).copy for group in named], options)
    else:
        epoch = order.group(bundles(sources), options)
    samples = np.fromiter(records(epoch), SAMPLE)
    summary.packed_rows = len(sizes) - 1 if options.joins_samples else 0
    return samples, np.cumsum(sizes), summary, list(media), contents


def _on_disk(array: np.ndarray) -> np.ndarray:
    """The same values in a temporary file, so that a run's memory does not grow with the number of rows."""
    if not len(array):
        return array
    with tempfile.TemporaryFile() as file:
        array.tofile(file)
        return np.memmap(file, array.dtype, "r")
