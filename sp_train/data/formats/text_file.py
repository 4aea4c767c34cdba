"""Files of text in any Unicode encoding, compressed or not. Each row can be read again from its byte offset."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

import pyarrow

from sp_train.data import cache, limits
from sp_train.data.errors import BadRow, DataError
from sp_train.data.records import Place

DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": pyarrow.input_stream,
    ".lz4": pyarrow.input_stream,
}
BLANK = " \t\r\n\ufeff\x1a"  # joined files keep their byte-order marks, and `copy /a` ends with Ctrl-Z
HEAD_CHARACTERS = 2**16

Piece = tuple[str, bool]  # a stretch of the file, and whether it is a row


class TextFile:
    """A file that is one document. Subclasses say how a file falls into rows, and what each of them holds."""

    def __init__(self, path: Path, folders: tuple[Path, ...]) -> None:
        self.name, self.folders = str(path), folders
        self.files: Sequence[Path] = [path.absolute()]
        self._path = path.absolute()
        self._version = self._stat()
        self._compressed = path.suffix.lower() in DECOMPRESSORS
        with self._open_bytes() as file:
            self._encoding = _encoding(file.read(4))
        # Both keep undecodable input as it is, so that offsets hold and only its own row is refused.
        self._errors = "surrogateescape" if self._encoding == "utf-8" else "surrogatepass"

    def split(self, file: TextIO) -> Iterator[Piece]:
        """The whole file, piece by piece."""
        yield file.read(limits.MAX_ROW_CHARACTERS + 1), True

    def parse(self, text: str, line: int) -> Any:
        """The row that a piece holds, which starts on that line. Raises `BadRow`."""
        return {"text": unix_lines(text.removeprefix("\ufeff"))}

    def head(self) -> str:
        with self._open_text() as file:
            return file.read(HEAD_CHARACTERS)

    def scan(self) -> Iterator[tuple[Place, Callable[[], Any]]]:
        row, line, offset = 0, 1, 0
        with self._open_text() as file:
            try:
                for text, is_row in self.split(file):
                    data = text.encode(self._encoding, self._errors)
                    if is_row:
                        row += 1
                        place = Place(row, line, offset, len(data))
                        if len(text) > limits.MAX_ROW_CHARACTERS:
                            yield place, refuse_large_row
                        elif self._compressed:  # so that a stream is never unpacked
                            yield place, partial(self._decode, data, place)
                        else:
                            yield place, partial(self.read, place)
                    offset += len(data)
                    line += text.count("\n") + text.count("\r") - text.count("\r\n")
            except (BadRow, UnicodeError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                where = f"{self.name}, row {row + 1} (line {line})"
                raise DataError(f"{where}: {error}. Rows cannot be told apart from here on, or skipped.") from None

    def read(self, place: Place) -> Any:
        if self._stat() != self._version:
            raise DataError(f"{self.name} was changed or removed while in use. Train on a copy that stays as it is.")
        with open(self.unpacked(), "rb") as file:
            file.seek(place.offset)
            return self._decode(file.read(place.size), place)

    def unpacked(self) -> Path:
        """The file in a form that can be read from any offset."""
        return cache.unpacked(self._path, self._unpack) if self._compressed else self._path

    def _decode(self, data: bytes, place: Place) -> Any:
        try:
            text = data.decode(self._encoding)
        except UnicodeDecodeError as error:
            byte = f"0x{data[error.start]:02x}"
            raise BadRow(f"byte {byte} is not valid {self._encoding.upper()}. Save the file as UTF-8") from None
        return self.parse(text, place.line)

    def _open_bytes(self) -> IO[bytes]:
        return DECOMPRESSORS[self._path.suffix.lower()](self._path) if self._compressed else open(self._path, "rb")

    def _open_text(self) -> TextIO:
        return io.TextIOWrapper(self._open_bytes(), self._encoding, self._errors, newline="")  # type: ignore[type-var]

    def _unpack(self, target: Path) -> None:
        with self._open_bytes() as packed, open(target, "wb") as plain:
            shutil.copyfileobj(packed, plain)

    def _stat(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def refuse_large_row() -> Any:
    raise BadRow(f"the row is longer than the limit of {limits.MAX_ROW_CHARACTERS:,} characters")


def _encoding(head: bytes) -> str:
    """The codec, named with its byte order so that it can start in the middle of the file."""
    encoding = json.detect_encoding(head).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        return encoding + ("-le" if head.startswith(codecs.BOM_LE) else "-be")
    return encoding
