"""The keys of one row, and what becomes of those that no reader takes."""

import re
import reprlib
from collections.abc import Collection, Iterable
from typing import Any

from sp_train.data.errors import AmbiguousRow, BadRow
from sp_train.data.report import Note
from sp_train.data.rows.references import LIST_KEYS, kind_of_file
from sp_train.data.rows.values import as_text, decoded, fields_of

_STRUCTURE = {"role", "from", "content", "value", "text", "type"}  # of turns, even if a column of the name is ignored
_PROSE_WORDS = 6
_WORD = re.compile(r"\S*[^\W\d_]\S*")
_SENTENCE_END = re.compile(r"([a-z]{2}[.!]|\?)(\s|$)")
_UNSPACED_PROSE = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{12}|[\u3002\uff01\uff1f]")  # Thai, CJK
_LIST_OF_TAGS = re.compile(r"(^|_)(ids?|tags?|keywords?|topics?|categor(y|ies)|languages?|sources?|types?|urls?)$")


class Fields:
    """A row's values by key. It records which have been read, and collects notes for the check's report."""

    def __init__(self, value: Any, ignore_keys: Collection[str], notes: set[Note]) -> None:
        self._ignore = {key.strip().lower() for key in ignore_keys}
        self.notes = notes
        self.values = {key: item for key, item in fields_of(value, "a row").items() if key not in self._ignore}
        self._read = set(LIST_KEYS)

    def of(self, value: Any, what: str) -> dict[str, Any]:
        """The fields of an object in the row, such as a turn, without those of --ignore-keys."""
        ignored = self._ignore - _STRUCTURE
        return {key: item for key, item in fields_of(value, what).items() if key not in ignored}

    @property
    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key not in self._read and not _is_empty(value)}

    def has_value(self, *keys: str) -> bool:
        return any(not _is_empty(self.values.get(key, "")) for key in keys)

    def has(self, *keys: str) -> bool:
        return any(key in self.values for key in keys)

    def take(self, *keys: str) -> Any:
        """The value of the first of the `keys` that the row has. An empty value gives way to a later key's."""
        present = [key for key in keys if key in self.values]
        key = min(present, key=lambda key: _is_empty(self.values[key]), default="")
        self._read.add(key)
        return self.values.get(key)

    def text(self, *keys: str) -> str:
        return as_text(self.take(*keys), f"`{keys[0]}`") if self.has(*keys) else ""

    def note_ignored(self, keys: Iterable[str], where: str = "") -> None:
        self.notes.update(("ignored", f"`{key[:50]}`{where}") for key in keys)

    def refuse_unread_content(self, used: str) -> None:
        """For a prompt that is built from columns. `used` is all the text and the media paths of the sample."""
        for key, value in self.unread.items():
            if found := _content_in(value, key, used):
                raise AmbiguousRow(
                    f"`{key}` holds {found} ({reprlib.repr(value)}) that would be left out of the sample. To use it, "
                    f"pass a --prompt-template that names the prompt's columns, such as '{{{key}}}\\n\\n{{question}}'. "
                    f"To leave it out, pass --ignore-keys {key}"
                )

    def refuse_unknown_numbers(self, fields: dict[str, Any], known: Collection[str], where: str) -> None:
        """A flag or a number on a turn may say whether to learn from it, so it cannot be ignored."""
        for key, value in fields.items():
            if key not in known and _has_number(value):
                raise BadRow(
                    f"{where} has `{key}`: {reprlib.repr(value)}, and its meaning is not known. If it says whether to "
                    f"learn from the turn, name it `weight`. If it does not matter, pass --ignore-keys {key}"
                )


def is_prose(text: str) -> bool:
    """Whether a text is more than an id or a short tag."""
    words = len(_WORD.findall(text[:1000]))
    is_sentence = words >= 3 and _SENTENCE_END.search(text)
    return bool(words >= _PROSE_WORDS or is_sentence or "\n" in text.strip() or _UNSPACED_PROSE.search(text))


def _content_in(value: Any, key: str, used: str) -> str | None:
    """What a value holds that a model could need, and that is not in `used` already."""
    value = decoded(value, strict=False)
    if isinstance(value, bytes):
        return "a media file"
    if isinstance(value, str):
        if value.strip() in used:
            return None
        if kind_of_file(value):
            return "a media file"
        return "text" if is_prose(value) else None
    if isinstance(value, dict):
        return next(filter(None, (_content_in(item, str(name), used) for name, item in value.items())), None)
    if not isinstance(value, list):
        return None
    if sum(isinstance(item, str) for item in value) > 1 and not _LIST_OF_TAGS.search(key):
        return None if all(isinstance(item, str) and item in used for item in value) else "a list of texts"
    return next(filter(None, (_content_in(item, key, used) for item in value)), None)


def _has_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_number, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):  # as a flag is spelt in a table
        return value.strip().lower() in ("true", "false", "0", "1", "0.0", "1.0")
    return isinstance(value, int | float)


def _is_empty(value: Any) -> bool:
    return value in ("", [], {})
