"""CSV and TSV files. A cell is the text that was typed: `007` stays `007`, and `NA` is no missing value."""

import csv
import io
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from sp_train.data import limits
from sp_train.data.errors import BadRow, DataError
from sp_train.data.formats.text_file import BLANK, Stretch, TextFile, unix_lines
from sp_train.data.rows.layouts import LAYOUT_KEYS

_MOST_TITLE_ROWS = 20
_SEPARATORS = ",;\t|"


class _Header(NamedTuple):
    names: list[str]
    separator: str  # with the blank after it, in a file that is typed as "a, b"
    number: int  # of rows above it

    @property
    def known(self) -> int:
        return len(LAYOUT_KEYS.intersection(self.names))


class CsvFile(TextFile):
    def __init__(self, path: Path, folders: tuple[Path, ...], separator: str, columns: Collection[str]) -> None:
        """The header is the first row that names one of the `columns`."""
        super().__init__(path, folders)
        head = self.head().lstrip("\ufeff")
        found = [header for other in (separator, *_SEPARATORS) for header in _headers(head, other, columns)]
        if not found:
            raise DataError(
                f"{path} has no header row with a column named {', '.join(columns)}. "
                f"It starts with {head.strip()[:80]!r}. Name the columns so, or pass --prompt-template."
            )
        self._header = max(found, key=lambda header: (header.known, len(header.names)))
        if twice := [name for name in self._header.names if name in LAYOUT_KEYS and self._header.names.count(name) > 1]:
            raise DataError(f"{path} has two columns named {twice[0]!r}. Rename one.")

    def split(self, file: TextIO) -> Iterator[Stretch]:
        taken: list[str] = []

        def lines() -> Iterator[str]:
            for line in file:
                taken.append(line)
                yield line.lstrip("\ufeff")

        try:
            for number, cells in enumerate(_reader(lines(), self._header.separator)):
                # Files that were joined end to end repeat their header.
                is_row = number > self._header.number and any(names := _names(cells)) and names != self._header.names
                yield Stretch("".join(taken), is_row)
                taken.clear()
        except csv.Error as error:
            raise BadRow(f"bad CSV: {error}") from None

    def parse(self, text: str, line: int) -> Any:
        names, separator, _ = self._header
        try:
            cells = next(_reader(io.StringIO(unix_lines(text)), separator, strict=True))
        except csv.Error as error:
            raise BadRow(f'bad CSV: {error}. Put a cell that has quotes in "quotes", and double its own') from None
        if any(cell.strip() for cell in cells[len(names) :]):
            raise BadRow(
                f"{len(cells)} cells are under {len(names)} column(s). Put a cell with {separator[0]!r} in quotes"
            )
        pairs = enumerate(zip(names, cells, strict=False), 1)
        return {name or f"column {number}": cell for number, (name, cell) in pairs if cell}


def _headers(head: str, separator: str, columns: Collection[str]) -> Iterator[_Header]:
    rows = itertools.islice(_reader(io.StringIO(head, newline=""), separator), _MOST_TITLE_ROWS + 1)
    for number, cells in enumerate(rows):
        if any(name in columns for name in _names(cells)):
            spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            yield _Header(_names(cells), separator + " " if spaced else separator, number)
            return


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip(BLANK).strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _reader(lines: Iterator[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARACTERS))  # by default, 128K characters
    return csv.reader(lines, delimiter=separator[0], skipinitialspace=len(separator) > 1, strict=strict)
