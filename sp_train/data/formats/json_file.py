"""JSON and JSON Lines files of any size. Only one row is in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from sp_train.data import limits
from sp_train.data.errors import BadRow
from sp_train.data.formats.text_file import BLANK, Stretch, TextFile
from sp_train.data.rows.values import parse_json

_CHUNK = 2**14
_DECODER = json.JSONDecoder(strict=False)
_OUTSIDE, _INSIDE = (re.compile(rf"[{BLANK},]*(\{bracket})?") for bracket in "[]")  # of an array, between rows


class JsonFile(TextFile):
    def split(self, file: TextIO) -> Iterator[Stretch]:
        first, second, *_ = [*filter(str.strip, self.head().lstrip(BLANK).splitlines()), "", ""]
        is_indented = first.rstrip().endswith((",", "[", "{")) and second.startswith((" ", "\t", '"'))
        if first.startswith("[") or first.rstrip() == "{" or is_indented:
            return _values(file)
        lines = iter(lambda: file.readline(limits.MAX_ROW_CHARACTERS + 1), "")
        return (Stretch(line, is_row=bool(line.strip(BLANK))) for line in lines)

    def parse(self, text: str, line: int) -> Any:
        return parse_json(text.strip(BLANK).removesuffix(","), line)


def looks_like_json(head: str) -> bool:
    """Whether a file starts as rows of JSON do, whatever its name."""
    return "".join(head.lstrip(BLANK)[:1000].split()).startswith(('{"', '[{"'))


def _values(file: TextIO) -> Iterator[Stretch]:
    """The elements of a top-level array, or indented objects that follow one another."""
    text, start, in_array = "", 0, False
    while True:
        if (gap := (_INSIDE if in_array else _OUTSIDE).match(text, start)) and gap[0]:
            yield Stretch(gap[0], is_row=False)
            start, in_array = gap.end(), in_array != bool(gap[1])
            continue
        try:
            end = _DECODER.raw_decode(text, start)[1]
        except json.JSONDecodeError as error:  # the row is broken, or goes on past what has been read
            text, start = text[start:], 0
            if len(text) > limits.MAX_ROW_CHARACTERS:
                raise BadRow(f"bad JSON, or a row past the limit of {limits.MAX_ROW_CHARACTERS:,} characters") from None
            if more := file.read(max(_CHUNK, len(text))):
                text += more
            elif text or in_array:
                near = error.doc[max(0, error.pos - 20) : error.pos + 20]
                raise BadRow(f"bad JSON, or the file is cut short: {error.msg} near {near!r}") from None
            else:
                return
        else:
            yield Stretch(text[start:end], is_row=True)
            start = end
