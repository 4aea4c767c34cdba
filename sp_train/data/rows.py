"""What every source of rows has in common."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Place(NamedTuple):
    """Where a row is. `row` and `line` count from 1; the last three are 0 in a table."""

    row: int
    line: int = 0
    offset: int = 0  # bytes
    size: int = 0


class Source(Protocol):
    name: str
    folders: tuple[Path, ...]  # where relative media paths start

    def scan(self) -> Iterator[tuple[Place, Callable[[], Any]]]:
        """Each row's place, and a call that gives the row or raises `BadRow`. Passing a row by is cheap."""

    def read(self, place: Place) -> Any:
        """The row at a place that `scan` gave."""


class Row(NamedTuple):
    """A row that has not been read yet."""

    source: Source
    place: Place
    load: Callable[[], Any]

    def __str__(self) -> str:
        line = f" (line {self.place.line})" if self.place.line not in (0, self.place.row) else ""
        return f"{self.source.name}, row {self.place.row}{line}"
