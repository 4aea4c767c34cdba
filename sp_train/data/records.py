"""The interface of a source of rows, and references to its rows."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Place(NamedTuple):
    """Where a row is. `row` and `line` count from 1; the last three are 0 in a table."""

    row: int
    line: int = 0
    offset: int = 0  # bytes
    size: int = 0


class Part(NamedTuple):
    """One of a row's several samples: a window of a document's characters, or the turns that a branch learns from."""

    start: int = 0
    stop: int = 0  # 0 for the whole row


class MediaVersion(NamedTuple):
    """Two 63-bit hashes of a row's media files. Both are 0 if it has none."""

    stamps: int = 0  # of their sizes and times, which is cheap but differs for a copy
    contents: int = 0


class Source(Protocol):
    name: str
    folders: tuple[Path, ...]  # where relative media paths start
    files: Sequence[Path]  # that hold the rows; none for a stream from the hub

    def scan(self) -> Iterator[tuple[Place, Callable[[], Any]]]:
        """Each row's place, and a call that gives the row or raises `BadRow`. Skipping a row is cheap."""

    def read(self, place: Place) -> Any:
        """The row at a place that `scan` gave."""


class Row(NamedTuple):
    """A row that has not been read yet."""

    source: Source
    place: Place
    load: Callable[[], Any]
    part: Part = Part()
    rejected: bool = False  # of a preference pair, the side that is meant
    media: MediaVersion = MediaVersion()  # as the check found them

    def __str__(self) -> str:
        line = f" (line {self.place.line})" if self.place.line not in (0, self.place.row) else ""
        return f"{self.source.name}, row {self.place.row}{line}"


def batch_rows(items: Sequence[Sequence[Row]], preference: bool) -> Sequence[Sequence[Row]]:
    """The rows of a batch. B preference pairs make 2B, the chosen ones first."""
    if not preference:
        return items
    return [*items, *([row._replace(rejected=True) for row in item] for item in items)]
