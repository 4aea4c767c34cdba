"""JSON and JSON Lines files of any size. Memory is that of one row, and a bad row does not hide the next."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from sp_train.data import limits
from sp_train.data.errors import BadRow
from sp_train.data.formats.text_file import BLANK, Piece, TextFile, refuse_large_row
from sp_train.data.rows.values import parse_json

_CHUNK = 2**14
_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile(f"[{BLANK},]*")
_STRING_OR_PUNCTUATION = re.compile(r'"(?:[^"\\\n]++|\\.?)*+"?|[][{},\n]')


class JsonFile(TextFile):
    def split(self, file: TextIO) -> Iterator[Piece]:
        first, second, *_ = [*filter(str.strip, self.head().lstrip(BLANK).splitlines()), "", ""]
        continued = first.rstrip().endswith((",", "[", "{")) and second.startswith((" ", "\t", '"'))
        return _values(file) if first.startswith("[") or first.rstrip() == "{" or continued else _lines(file)

    def parse(self, text: str, line: int) -> Any:
        return parse_json(text.strip(BLANK).removesuffix(","), line)


def looks_like_json(head: str) -> bool:
    """Whether a file starts as rows of JSON do, whatever its name."""
    return "".join(head.lstrip(BLANK)[:1000].split()).startswith(('{"', '[{"'))


def _lines(file: TextIO) -> Iterator[Piece]:
    inside = False  # a line that is past the limit
    while text := file.readline(limits.MAX_ROW_CHARACTERS + 1):
        yield text, not inside and bool(text.strip(BLANK))
        inside = not text.endswith(("\n", "\r"))


def _values(file: TextIO) -> Iterator[Piece]:
    """The elements of a top-level array, or indented objects that follow one another."""
    buffer, start, in_array, ended = "", 0, False, False
    while start < len(buffer) or not ended:
        if (gap := _GAP.match(buffer, start)) and gap[0]:
            yield gap[0], False
            start = gap.end()
        elif buffer.startswith("]" if in_array else "[", start):
            yield buffer[start], False
            in_array = not in_array
            start += 1
        elif (end := _end_of_row(buffer, start)) and (end < len(buffer) or ended):
            yield buffer[start:end], True
            start = end
        elif ended:
            raise BadRow("bad JSON: the file ends inside this row. It is cut short, or a bracket or a quote is missing")
        else:  # the row goes on past the buffer
            buffer, start = buffer[start:], 0
            if len(buffer) > limits.MAX_ROW_CHARACTERS:
                refuse_large_row()
            more = file.read(max(_CHUNK, min(len(buffer), limits.MAX_ROW_CHARACTERS + 1 - len(buffer))))
            buffer, ended = buffer + more, not more
    if in_array:
        raise BadRow("bad JSON: the file ends before its closing ']', so it may be cut short")


def _end_of_row(buffer: str, start: int) -> int | None:
    """None if the row does not end within the buffer."""
    if buffer.startswith("{", start):  # all else is a bad row, and a stray quote would swallow the next one
        with contextlib.suppress(ValueError, RecursionError):
            return _DECODER.raw_decode(buffer, start)[1]
    # The decoder stops at a fault, and --skip-bad-rows has to step over it: a broken row ends where its brackets do.
    depth = 0
    for token in _STRING_OR_PUNCTUATION.finditer(buffer, start):
        if depth == 0 and token[0] in (",", "\n", "]"):
            return max(token.start(), start + 1)
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth > _CHUNK:
            raise BadRow(f"the JSON is nested deeper than the limit of {limits.MAX_NESTING} levels")
        if depth <= 0 and token[0] in ("]", "}"):
            return token.end()
    return None
