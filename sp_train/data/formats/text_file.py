"""Files of text in any Unicode encoding, compressed or not. A row is read again by its offset in plain UTF-8."""

import io
import json
import lzma
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow

from sp_train.data import cache, limits
from sp_train.data.errors import BadRow, DataError
from sp_train.data.records import Place

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4")
BLANK = " \t\r\n\ufeff\x1a"  # joined files keep their byte-order marks, and `copy /a` ends with Ctrl-Z
_HEAD_CHARACTERS = 2**16
_ERRORS = "surrogateescape"  # keeps a bad byte as it is, so that offsets hold and only its own row is refused


class Stretch(NamedTuple):
    text: str
    is_row: bool  # or else what lies between rows


class TextFile:
    """A file that is one document. Subclasses say how a file falls into rows, and what each of them holds."""

    def __init__(self, path: Path, folders: tuple[Path, ...]) -> None:
        self.name, self.folders, self._path = str(path), folders, path.absolute()
        self.files: Sequence[Path] = [self._path]
        self._version = self._size_and_time()
        with self._open_bytes() as file:
            self._encoding = json.detect_encoding(file.read(4)).removesuffix("-sig")  # the mark counts in offsets
        self._is_plain = self._encoding == "utf-8" and path.suffix not in COMPRESSED

    def split(self, file: TextIO) -> Iterator[Stretch]:
        """Stretches that add up to the whole file."""
        yield Stretch(file.read(limits.MAX_ROW_CHARACTERS + 1), is_row=True)

    def parse(self, text: str, line: int) -> Any:
        """The row in a stretch that starts on that line. Raises `BadRow`."""
        return {"text": unix_lines(text.removeprefix("\ufeff"))}

    def head(self) -> str:
        with self._open_text() as file:
            return file.read(_HEAD_CHARACTERS)

    def scan(self) -> Iterator[tuple[Place, Callable[[], Any]]]:
        row, line, offset = 0, 1, 0
        with self._open_text() as file:
            try:
                for text, is_row in self.split(file):
                    data = text.encode(errors=_ERRORS)
                    if is_row:
                        row += 1
                        place = Place(row, line, offset, len(data))
                        # Any other file is read as it goes by, so that a stream never has to unpack it.
                        yield place, partial(self.read, place) if self._is_plain else partial(self._decode, data, line)
                    offset += len(data)
                    line += unix_lines(text).count("\n")
            except (BadRow, ValueError, OSError, EOFError, RecursionError, lzma.LZMAError) as error:
                where = f"{self.name}, row {row + 1} (line {line})"
                raise DataError(f"{where}: {error}. Rows cannot be told apart from here on, or skipped.") from None

    def read(self, place: Place) -> Any:
        if self._size_and_time() != self._version:
            raise DataError(f"{self.name} was changed or removed while in use. Train on a copy that stays as it is.")
        with open(self.unpacked(), "rb") as file:
            file.seek(place.offset)
            return self._decode(file.read(place.size), place.line)

    def unpacked(self) -> Path:
        """The file as plain UTF-8."""
        return self._path if self._is_plain else cache.unpacked(self._path, self._unpack)

    def _decode(self, data: bytes, line: int) -> Any:
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            fix = "Save the file as UTF-8, or give it an ending such as .gz if it is compressed"
            raise BadRow(f"byte 0x{data[error.start]:02x} is not valid UTF-8. {fix}") from None
        if len(text) > limits.MAX_ROW_CHARACTERS:
            raise BadRow(f"the row is longer than the limit of {limits.MAX_ROW_CHARACTERS:,} characters")
        return self.parse(text, line)

    def _open_bytes(self) -> Any:
        return lzma.open(self._path) if self._path.suffix == ".xz" else pyarrow.input_stream(self._path)

    def _open_text(self) -> TextIO:
        return io.TextIOWrapper(self._open_bytes(), self._encoding, _ERRORS, newline="")

    def _unpack(self, target: Path) -> None:
        with self._open_text() as packed, open(target, "w", encoding="utf-8", errors=_ERRORS, newline="") as plain:
            shutil.copyfileobj(packed, plain)

    def _size_and_time(self) -> tuple[int, int] | None:
        return cache.stamp(self._path)[1:3] if self._path.exists() else None


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
