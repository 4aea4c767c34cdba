"""Files of text in any Unicode encoding, compressed or not. Each row can be read again from its byte offset."""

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


class Stretch(NamedTuple):
    text: str
    is_row: bool  # or else what lies between rows


class TextFile:
    """A file that is one document. Subclasses say how a file falls into rows, and what each of them holds."""

    def __init__(self, path: Path, folders: tuple[Path, ...]) -> None:
        self.name, self.folders, self._path = str(path), folders, path.absolute()
        self.files: Sequence[Path] = [self._path]
        self._compressed = path.suffix in COMPRESSED
        self._version = self._size_and_time()
        with self._open_bytes() as file:
            head = file.read(4)
        # A codec that expects a byte-order mark cannot start in the middle of the file.
        order = "-le" if head.startswith(b"\xff") else "-be"
        marked = {"utf-8-sig": "utf-8", "utf-16": "utf-16" + order, "utf-32": "utf-32" + order}
        self._encoding = marked.get(found := json.detect_encoding(head), found)
        # Both keep undecodable input as it is, so that offsets hold and only its own row is refused.
        self._errors = "surrogateescape" if self._encoding == "utf-8" else "surrogatepass"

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
                    data = text.encode(self._encoding, self._errors)
                    if is_row:
                        row += 1
                        place = Place(row, line, offset, len(data))
                        # A compressed file is read as it goes by, so that a stream never has to unpack it.
                        yield (
                            place,
                            partial(self._decode, data, line) if self._compressed else partial(self.read, place),
                        )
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
        """The file in a form that can be read from any offset."""
        return cache.unpacked(self._path, self._unpack) if self._compressed else self._path

    def _decode(self, data: bytes, line: int) -> Any:
        try:
            text = data.decode(self._encoding)
        except UnicodeDecodeError as error:
            fix = "Save the file as UTF-8, or give it an ending such as .gz if it is compressed"
            raise BadRow(f"byte 0x{data[error.start]:02x} is not valid {self._encoding.upper()}. {fix}") from None
        if len(text) > limits.MAX_ROW_CHARACTERS:
            raise BadRow(f"the row is longer than the limit of {limits.MAX_ROW_CHARACTERS:,} characters")
        return self.parse(text, line)

    def _open_bytes(self) -> Any:
        return lzma.open(self._path) if self._path.suffix == ".xz" else pyarrow.input_stream(self._path)

    def _open_text(self) -> TextIO:
        return io.TextIOWrapper(self._open_bytes(), self._encoding, self._errors, newline="")

    def _unpack(self, target: Path) -> None:
        with self._open_bytes() as packed, open(target, "wb") as plain:
            shutil.copyfileobj(packed, plain)

    def _size_and_time(self) -> tuple[int, int] | None:
        return cache.stamp(self._path)[1:3] if self._path.exists() else None


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
