"""Tells whether the data, its media and the processor are those of an earlier run."""

import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Sequence
from importlib.metadata import version
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from sp_train.data import cache
from sp_train.data.errors import BadRow
from sp_train.data.media.files import Finder
from sp_train.data.records import MediaVersion, Source

T = TypeVar("T")
MediaName = tuple[int, str]  # a source's number, and a path as one of its rows writes it

_REMEMBERED_FROM_BYTES = 2**26  # smaller files are hashed again by each process
_MEDIA_END_BYTES = 2**16
_HUB_STREAM_ROWS = 64
_THREADS = 16  # a network file system is slow to answer, and answers many at once


def data_digest(sources: Sequence[Source]) -> str:
    """Hashes the files' contents, in order. A stream from the hub has no files, so its first rows are hashed."""
    files = _in_threads(_file_digest, [file for source in sources for file in source.files])
    heads = [itertools.islice(source.scan(), _HUB_STREAM_ROWS) for source in sources if not source.files]
    return cache.digest([files, [[cache.digest(load()) for _, load in head] for head in heads]])


def media_stamps(media: Sequence[MediaName], finders: Sequence[Finder]) -> str:
    """A hash that changes when a media file is written, moved, deleted or added. It reads none of them."""
    return _of_media(cache.stamp, media, finders)


def media_version(paths: Sequence[str], finder: Finder, known: MediaVersion | None = None) -> MediaVersion:
    """Hashes one row's media files, unless they have the stamps that are `known`. A missing file raises `BadRow`."""
    if not paths:
        return MediaVersion()
    try:
        files = [file for path in paths for file in _files_at(path, finder)]
        stamps = _short_digest([cache.stamp(file) for file in files])
        if known and known.stamps == stamps:
            return known
        return MediaVersion(stamps, _short_digest([_file_digest(file) for file in files]))
    except OSError as error:
        raise BadRow(f"{error.filename} cannot be read: {error.strerror}") from None


def media_ends_digest(media: Sequence[MediaName], finders: Sequence[Finder]) -> str:
    """Hashes each file's size and both its ends. The run.json of older runs has no other record of their media."""
    return _of_media(_ends_digest, media, finders)


def encoder_digest(processor: Any) -> str:
    """Hashes everything that turns a row into tokens: the processor, and the code that uses it."""
    tokenizer = getattr(processor, "tokenizer", processor)
    settings = [tokenizer.special_tokens_map, tokenizer.chat_template, tokenizer.split_special_tokens]
    if processor is not tokenizer:
        settings += [processor.to_json_string(), processor.chat_template]
    return cache.digest([type(processor), tokenizer.backend_tokenizer.to_str(), settings, _code_digest()])


@functools.cache
def _code_digest() -> str:
    code = [_file_digest(file) for file in sorted(Path(__file__).parent.rglob("*.py"))]
    return cache.digest([code, [version(name) for name in ("transformers", "tokenizers", "datasets", "pillow", "av")]])


def _short_digest(value: Any) -> int:
    return int(cache.digest(value)[:16], 16) >> 1


def _file_digest(path: Path) -> str:
    return _digest_of_version(cache.stamp(path))


@functools.lru_cache(maxsize=2**14)
def _digest_of_version(stamp: cache.Stamp) -> str:
    def read() -> str:
        with open(stamp.path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return cache.remembered("sha256", stamp, read) if stamp.size >= _REMEMBERED_FROM_BYTES else read()


def _ends_digest(path: Path) -> tuple[int, str]:
    size = path.stat().st_size
    with open(path, "rb") as file:
        ends = [os.pread(file.fileno(), _MEDIA_END_BYTES, start) for start in (0, max(0, size - _MEDIA_END_BYTES))]
    return size, hashlib.sha256(b"".join(ends)).hexdigest()


def _of_media(describe: Callable[[Path], object], media: Sequence[MediaName], finders: Sequence[Finder]) -> str:
    def of_one(name: MediaName) -> object:
        number, reference = name
        try:
            return [describe(file) for file in _files_at(reference, finders[number])]
        except (BadRow, OSError):
            return None

    return cache.digest(_in_threads(of_one, media))


def _files_at(reference: str, finder: Finder) -> list[Path]:
    """The file, or the frames in a folder."""
    path = finder.find(reference, "file").content
    assert isinstance(path, Path)
    return sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]


def _in_threads(work: Callable[[T], object], items: Sequence[T]) -> list[object]:
    with ThreadPool(_THREADS) as pool:
        results = pool.map(work, items)
    pool.join()  # leaving the block does not wait for its threads
    return results
