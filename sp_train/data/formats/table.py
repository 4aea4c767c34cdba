"""Parquet and Arrow files, and data sets on the hub, through `datasets`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sp_train.data.errors import DataError
from sp_train.data.records import Place
from sp_train.data.rows.values import without_nulls


class Table:
    """A `datasets` data set, memory-mapped or streamed."""

    def __init__(self, dataset: Any, name: str, folders: tuple[Path, ...], files: Sequence[Path] = ()) -> None:
        self.name, self.folders = name, folders
        self.files = files or [Path(file["filename"]) for file in getattr(dataset, "cache_files", ())]
        self._dataset = dataset.with_format(None)  # a copy
        _keep_encoded(self._dataset.info.features)

    def scan(self) -> Iterator[tuple[Place, Callable[[], Any]]]:
        if hasattr(self._dataset, "__len__"):
            for place in map(Place, range(1, len(self._dataset) + 1)):
                yield place, partial(self.read, place)
            return
        number = 0
        try:
            # Unlike iter(dataset), this does not divide shards among data-loader workers: rows keep their numbers.
            for batch in self._dataset.iter(batch_size=1):
                number += 1
                yield Place(number), partial(without_nulls, {key: values[0] for key, values in batch.items()})
        except Exception as error:
            raise DataError(f"{self.name}, row {number + 1}: the stream broke off: {error}") from error

    def read(self, place: Place) -> Any:
        return without_nulls(self._dataset[place.row - 1])


def _keep_encoded(feature: Any) -> None:
    """Has images and videos come as their bytes or path, to be decoded like those of any other source."""
    if isinstance(feature, dict):
        for child in feature.values():
            _keep_encoded(child)
    elif hasattr(feature, "feature"):
        _keep_encoded(feature.feature)
    elif type(feature).__name__ in ("Image", "Video", "Audio"):
        feature.decode = False
