"""Opens what the user names: a file, a folder, or a data set on the hub."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sp_train.data.errors import DataError
from sp_train.data.jsonfile import JsonFile
from sp_train.data.options import DataOptions
from sp_train.data.rows import Place, Row, Source
from sp_train.errors import suggest

Names = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_JSON = (".json", ".jsonl", ".ndjson")
_FILES = (*_JSON, ".parquet", ".arrow", ".csv", ".txt", ".gz")
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")


class Table:
    """A `datasets` data set, memory-mapped or streamed."""

    def __init__(self, dataset: Any, name: str, folders: tuple[Path, ...]) -> None:
        self.name, self.folders = name, folders
        self._dataset = dataset.with_format(None)  # a copy
        _keep_encoded(self._dataset.info.features)

    def scan(self) -> Iterator[tuple[Place, Callable[[], Any]]]:
        if hasattr(self._dataset, "__len__"):
            for place in map(Place, range(1, len(self._dataset) + 1)):
                yield place, partial(self.read, place)
            return
        number = 0
        try:
            # Unlike iter(dataset), this does not deal shards out to data-loader workers: rows keep their numbers.
            for batch in self._dataset.iter(batch_size=1):
                number += 1
                yield Place(number), partial(dict, {key: values[0] for key, values in batch.items()})
        except Exception as error:
            raise DataError(f"{self.name}, row {number + 1}: the stream broke off: {error}") from error

    def read(self, place: Place) -> Any:
        return self._dataset[place.row - 1]


def open_sources(names: Names, options: DataOptions) -> list[Source]:
    if options.media_root is not None and not Path(options.media_root).expanduser().is_dir():
        raise DataError(f"--media-root {options.media_root} is not a folder.")
    sources: list[Source] = []
    for name in [names] if isinstance(names, str | os.PathLike) else names:
        try:
            sources += _open(os.fspath(name), options)
        except DataError:
            raise
        except Exception as error:  # `datasets` and Arrow raise many types, and hide the reason in the cause
            raise DataError(f"{name} cannot be read: {error} {error.__cause__ or ''}".strip()) from error
    return sources


def all_rows(sources: Sequence[Source]) -> Iterator[Row]:
    for source in sources:
        for place, load in source.scan():
            yield Row(source, place, load)


def _open(name: str, options: DataOptions) -> list[Source]:
    path = Path(name).expanduser()
    if path.is_file():
        return [_open_file(path, options)]
    if path.is_dir():
        return _open_folder(path, options)
    if path.exists():
        raise DataError(f"{name} is a pipe or a device. Rows are read more than once, so save them to a file.")
    if name.lower().endswith(_FILES) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        raise DataError(f"{name} does not exist.{suggest(path.name, siblings)}")
    return [Table(_load(name, options), name, (Path.cwd(),))]


def _open_file(path: Path, options: DataOptions) -> Source:
    with open(path, "rb") as file:
        head = file.read(8)
    folders = (path.absolute().parent,)
    if head.startswith(_ARCHIVES):
        raise DataError(f"{path} is compressed. Unpack it first.")
    if not head.startswith(b"PAR1"):
        return JsonFile(path, folders)
    import datasets

    dataset = datasets.Dataset.from_parquet(glob.escape(str(path.absolute())), streaming=options.streaming)
    return Table(dataset, str(path), folders)


def _open_folder(path: Path, options: DataOptions) -> list[Source]:
    import datasets

    folder = path.absolute()
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        dataset = datasets.load_from_disk(str(path))
        dataset = _split(dataset, path, options) if isinstance(dataset, dict) else dataset
        return [Table(dataset, str(path), (folder, folder.parent))]
    # `datasets` knows which files make up a split. Those that are JSON are still better read here.
    splits = datasets.load_dataset_builder(str(folder), options.subset).config.data_files
    files = [Path(file) for file in _split(splits, path, options)]
    if all(file.suffix.lower() in _JSON for file in files):
        return [JsonFile(file, (file.parent, folder)) for file in files]
    return [Table(_load(str(folder), options), str(path), (files[0].parent, folder))]


def _load(name: str, options: DataOptions) -> Any:
    import datasets

    return datasets.load_dataset(name, options.subset, split=options.split or "train", streaming=options.streaming)


def _split(splits: dict[str, Any], path: Path, options: DataOptions) -> Any:
    name = options.split or "train"
    if name not in splits:
        raise DataError(f"{path} has no split {name!r}. Set --split to {' or '.join(map(str, splits))}.")
    return splits[name]


def _keep_encoded(feature: Any) -> None:
    """Has images and videos come as their bytes or path, to be decoded like those of any other source."""
    if isinstance(feature, dict):
        for child in feature.values():
            _keep_encoded(child)
    elif hasattr(feature, "feature"):
        _keep_encoded(feature.feature)
    elif type(feature).__name__ in ("Image", "Video", "Audio"):
        feature.decode = False
