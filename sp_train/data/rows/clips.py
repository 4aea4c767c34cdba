"""Gives a row's videos and audio the clip times, frame rate and sizes that the row states beside them."""

import re
from dataclasses import replace

from sp_train.data.errors import AmbiguousRow
from sp_train.data.rows.conversation import Turn
from sp_train.data.rows.fields import Fields
from sp_train.data.rows.references import Medium, option_name, read_options


def apply_row_options(turns: list[Turn], row: Fields) -> None:
    """What a typed part says of its own medium comes first."""
    kinds = set()
    for turn in turns:
        for at, part in enumerate(turn.parts):
            if isinstance(part, Medium):
                given = {key: row.take(key) for key in row.values if option_name(key, part.kind)}
                turn.parts[at] = replace(part, options=read_options(given, part.kind, "the row") | part.options)
                kinds.add(part.kind)
    if kinds - {"image"}:
        for key, value in row.unread.items():
            is_time = re.search(r"(^|_)(start|begin|end|stop)(_|$)", key) and re.search(r"^[\d:.]+$", str(value))
            if is_time or (key in ("clip", "segment") and isinstance(value, list | dict)):
                raise AmbiguousRow(
                    f"`{key}` may say which part of the file to use, in a form that is not known. Write `start` and "
                    f"`end` in seconds, or pass --ignore-keys {key} to use the whole file"
                )
