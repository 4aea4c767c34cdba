"""JSON and JSON Lines files of any size, in any Unicode encoding.

Rows are first told apart, and each is then parsed alone by the standard library. So memory is that of one row, a bad
row does not hide the next, and a row can be read again from its byte offset.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from sp_train.data import limits
from sp_train.data.errors import BadRow, DataError
from sp_train.data.rows import Place

_CHUNK = 2**16
_BLANK = " \t\r\n\ufeff\x1a"  # joined files keep their byte-order marks, and `copy /a` ends with Ctrl-Z
_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_GAP = re.compile(f"[{_BLANK},]*+")
_UP_TO_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]++|{_STRING})*+')
_SCALAR = re.compile(r'(?:"(?:[^"\\\n]++|\\.?)*+"?|[^,\]\r\n])++')  # its string may be open at the buffer's end
_SPANS_LINES = re.compile(rf'[{_BLANK}]*+(?:\[|\{{[ \t]*+[\r\n]|\{{[^\r\n]*[,\[{{][ \t]*+[\r\n]++(?:"|[ \t]++\S))')

Piece = tuple[str, bool]  # a stretch of the file, and whether it is a row


class JsonFile:
    def __init__(self, path: Path, folders: tuple[Path, ...]) -> None:
        self.name, self.folders = str(path), folders
        self._path = path.absolute()
        self._version = self._stat()
        with open(path, "rb") as file:
            self._encoding = _encoding(file.read(4))
        # Both keep undecodable input as it is, so that offsets hold and only its own row is refused.
        self._errors = "surrogateescape" if self._encoding == "utf-8" else "surrogatepass"

    def scan(self) -> Iterator[tuple[Place, Callable[[], Any]]]:
        row, line, offset = 0, 1, 0
        with open(self._path, encoding=self._encoding, errors=self._errors, newline="") as file:
            try:
                split = _values if _SPANS_LINES.match(file.read(_CHUNK)) else _lines
                file.seek(0)
                for text, is_row in split(file):
                    size = len(text.encode(self._encoding, self._errors))
                    if is_row:
                        row += 1
                        place = Place(row, line, offset, size)
                        yield place, partial(self.read, place) if len(text) <= limits.MAX_ROW_CHARACTERS else _too_large
                    offset += size
                    line += text.count("\n") + text.count("\r") - text.count("\r\n")
            except (BadRow, UnicodeError) as error:
                where = f"{self.name}, row {row + 1} (line {line})"
                raise DataError(f"{where}: {error}. Rows cannot be told apart from here on, or skipped.") from None

    def read(self, place: Place) -> Any:
        if self._stat() != self._version:
            raise DataError(f"{self.name} was changed or removed while in use. Train on a copy that stays as it is.")
        with open(self._path, "rb") as file:
            file.seek(place.offset)
            data = file.read(place.size)
        try:
            text = data.decode(self._encoding)
        except UnicodeDecodeError as error:
            byte = f"0x{data[error.start]:02x}"
            raise BadRow(f"byte {byte} is not valid {self._encoding.upper()}. Save the file as UTF-8") from None
        return parse_json(text.strip(_BLANK).removesuffix(","), place.line)

    def _stat(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns


def parse_json(text: str, line: int = 1) -> Any:
    too_deep = f"the JSON is nested deeper than the limit of {limits.MAX_NESTING} levels"
    try:
        value = json.loads(text, strict=False, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        cause, near = error.msg.removesuffix(" at"), text[max(0, error.pos - 20) : error.pos + 20]
        raise BadRow(f"bad JSON: {cause} at line {line + error.lineno - 1}, near {near!r}") from None
    except ValueError as error:  # a number of thousands of digits
        raise BadRow(f"bad JSON: {error}") from None
    except RecursionError:
        raise BadRow(too_deep) from None
    level = [value]
    for _ in range(limits.MAX_NESTING + 1):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nested:
            return value
        level = [child for children in nested for child in children]
    raise BadRow(too_deep)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise BadRow(f"bad JSON: the key {key!r} comes twice, with different values")
        result[key] = value
    return result


def _encoding(head: bytes) -> str:
    """The codec, named with its byte order so that it can start in the middle of the file."""
    encoding = json.detect_encoding(head).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        return encoding + ("-le" if head.startswith(codecs.BOM_LE) else "-be")
    return encoding


def _too_large() -> Any:
    raise BadRow(f"the row is longer than the limit of {limits.MAX_ROW_CHARACTERS:,} characters")


def _lines(file: TextIO) -> Iterator[Piece]:
    inside = False  # a line that is past the limit
    while text := file.readline(limits.MAX_ROW_CHARACTERS + 1):
        yield text, not inside and bool(text.strip(_BLANK))
        inside = not text.endswith(("\n", "\r"))


def _values(file: TextIO) -> Iterator[Piece]:
    """The elements of a top-level array, or indented objects that follow one another."""
    buffer, start, in_array, ended = "", 0, False, False
    while start < len(buffer) or not ended:
        is_row, first = False, buffer[start : start + 1]
        end = _end_of(_GAP, buffer, start)
        if end == start and first == "[]"[in_array]:
            in_array = not in_array
            yield first, False
            start += 1
            continue
        if end == start and first:
            is_row = True
            end = _closing(buffer, start) if first in "[{" else max(_end_of(_SCALAR, buffer, start), start + 1)
        if end < len(buffer) or (ended and end == len(buffer)):
            yield buffer[start:end], is_row
            start = end
        elif ended:
            raise BadRow("bad JSON: the file ends inside this row. It is cut short, or a bracket or a quote is missing")
        else:  # the piece may go on past the buffer
            buffer, start = buffer[start:], 0
            if len(buffer) > limits.MAX_ROW_CHARACTERS:
                _too_large()
            more = file.read(max(_CHUNK, min(len(buffer), limits.MAX_ROW_CHARACTERS + 1 - len(buffer))))
            buffer, ended = buffer + more, not more
    if in_array:
        raise BadRow("bad JSON: the file ends before its closing ']', so it may be cut short")


def _closing(buffer: str, position: int) -> int:
    """The end of the object or array that opens at `position`; past the buffer when it does not close there."""
    depth = 0
    while position < len(buffer):
        if buffer[position] == '"':  # a string that its line does not close: the parser will say so
            position = buffer.find("\n", position)
            if position < 0:
                break
        else:
            depth += 1 if buffer[position] in "[{" else -1
            if depth == 0:
                return position + 1
            if depth > _CHUNK:
                raise BadRow(f"the JSON is nested deeper than the limit of {limits.MAX_NESTING} levels")
        position = _end_of(_UP_TO_BRACKET, buffer, position + 1)
    return len(buffer) + 1


def _end_of(pattern: re.Pattern[str], buffer: str, start: int) -> int:
    match = pattern.match(buffer, start)
    return match.end() if match else start
