"""Builds a prompt from a row's columns: in the usual order, or as --prompt-template says."""

import json
from typing import Any

from sp_train.data.errors import AmbiguousRow, BadRow
from sp_train.data.options import PLACEHOLDER
from sp_train.data.rows.choices import CHOICE_KEYS, Choices
from sp_train.data.rows.fields import Fields, is_prose
from sp_train.data.rows.references import KINDS, LIST_KEYS, kind_of_file
from sp_train.data.rows.turns import TEXT_KEYS, role_of
from sp_train.data.rows.values import as_list, as_text, decoded
from sp_train.errors import suggest

_PASSAGE_KEYS = ("passage", "article", "document")  # some sets keep only an id under these
QUESTION_KEYS = ("problem", "query", "question")
PROMPT_KEYS = ("instruction", "prompt", "context", *_PASSAGE_KEYS, "text", "input", *QUESTION_KEYS)  # in order
_ALPACA_PREAMBLE = "Below is an instruction"


def as_turns(value: Any, role: str) -> list[Any]:
    """A prompt or an answer, which may be a text, a turn or a list of turns."""
    return list(as_list(decoded(value))) if holds_turns(value) else [{"role": role, "content": value}]


def holds_turns(value: Any) -> bool:
    if isinstance(value, str):  # a cell of a CSV file may be a list of turns in JSON; any other JSON is text
        turns = decoded(value, strict=False)
        return isinstance(turns, list) and bool(turns) and all(isinstance(t, dict) and role_of(t) for t in turns)
    return isinstance(value, list | dict)


def prompt_from_columns(row: Fields, answer: Any) -> list[Any]:
    """The prompt's turns. Its texts are joined with blank lines, after any column that holds earlier turns."""
    turns: list[Any] = []
    texts: dict[str, str] = {}
    for key in filter(row.has, PROMPT_KEYS):
        value = row.values[key]
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            texts[key] = "\n\n".join(as_text(item, f"`{key}`") for item in row.take(key))
        elif not holds_turns(value):
            if key not in _PASSAGE_KEYS or is_prose(str(value)):
                texts[key] = row.text(key)
        elif key in ("prompt", *QUESTION_KEYS) or all(_is_turn(turn, row) for turn in as_turns(value, "user")):
            turns += as_turns(row.take(key), "user")
    for key in ("text", "prompt"):
        if key in texts and _restates_the_row(key, texts, answer):
            del texts[key]
    whole = texts.get("prompt", "")  # it often includes the other columns
    parts = [text for key, text in texts.items() if key == "prompt" or not (text in whole and is_prose(text))]
    said = [text_of(turn, row) for turn in turns]
    turns = with_text(turns, "\n\n".join(text for text in dict.fromkeys(parts) if text and text not in said), row)
    if not turns and not texts:
        raise AmbiguousRow(f"no prompt can be made of {list(row.unread)}. Name its columns in --prompt-template")
    return turns or as_turns("", "user")  # the media may be the whole question


def with_text(turns: list[Any], text: str, row: Fields, separator: str = "\n\n") -> list[Any]:
    """Adds a text to the end of the user's last turn, or as a new turn after any other."""
    if not text:
        return turns
    last = row.of(turns[-1], "a turn") if turns else {}
    if role_of(last) != "user":
        return [*turns, {"role": "user", "content": text}]
    key = next((key for key in TEXT_KEYS if key in last), "content")
    return [*turns[:-1], last | {key: [*as_list(last.get(key, "")), separator + text]}]


def with_choices(turns: list[Any], choices: Choices | None, row: Fields) -> list[Any]:
    if choices is None or (turns and choices.are_in(text_of(turns[-1], row))):
        return turns
    return with_text(turns, "\n".join(choices.lines), row, "\n")


def prompt_from_template(template: str, row: Fields, choices: Choices | None) -> list[Any]:
    parts: list[Any] = []
    position = 0
    for match in PLACEHOLDER.finditer(template):
        parts.append(template[position : match.start()])
        position, key = match.end(), (match["key"] or "").lower()
        if not key:
            parts.append(match[0][1:-1])
        elif key in CHOICE_KEYS and choices:
            parts.append("\n".join(choices.lines))
        elif row.has(key):
            parts += _as_parts(row.take(key), key)
        elif not match["optional"]:
            raise AmbiguousRow(
                f"--prompt-template names `{key}`, which this row lacks.{suggest(key, list(row.values))} "
                f"Write {{{key}?}} for a column that may be empty"
            )
    return [{"role": "user", "content": [*parts, template[position:]]}]


def _as_parts(value: Any, key: str) -> list[Any]:
    """A column as a part of the prompt. The items of a list get a line each."""
    parts: list[Any] = []
    for item in as_list(value):
        is_file = key in LIST_KEYS or isinstance(item, bytes)
        if kind := next((kind for kind in KINDS if is_file and key.startswith(kind)), None) or kind_of_file(item):
            parts.append({"type": kind, kind: item})
        elif isinstance(item, bytes):
            raise BadRow(f"`{key}` holds a file of an unknown kind. Name the column image, video or audio")
        else:
            text = item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=str)
            parts.append("\n" + text if parts else text)
    return parts


def _restates_the_row(key: str, texts: dict[str, str], answer: Any) -> bool:
    """Many sets keep each row once more, formatted for some model, under `text` or `prompt`."""
    text = texts[key]
    asked = [texts[other] for other in ("instruction", "prompt", *QUESTION_KEYS) if other != key and texts.get(other)]
    if not asked:
        return False
    has_answer = isinstance(answer, str | int | float) and str(answer) in text.partition(asked[0])[2]
    if "instruction" in texts:
        return text.startswith(_ALPACA_PREAMBLE) or has_answer or (key == "prompt" and asked[0] in text)
    return key == "text" and has_answer


def _is_turn(value: Any, row: Fields) -> bool:
    return isinstance(value, dict) and role_of(row.of(value, "a turn")) is not None


def text_of(turn: Any, row: Fields) -> str:
    fields = row.of(turn, "a turn")
    content = next((fields[key] for key in TEXT_KEYS if key in fields), "")
    items = [item.get("text") or item.get("value") if isinstance(item, dict) else item for item in as_list(content)]
    return "".join(item for item in items if isinstance(item, str))
