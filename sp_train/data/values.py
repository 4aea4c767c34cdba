"""Reads the values in a row, as JSON, Arrow, pandas and CSV files hold them."""

import re
import reprlib
from typing import Any

from sp_train.data.errors import BadRow
from sp_train.data.jsonfile import parse_json


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """An object's fields, without the nulls that Arrow and pandas fill in for the keys of other rows."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} must be a JSON object, not {reprlib.repr(value)}")
    return {key.strip().lower(): item for key, item in value.items() if item is not None and item == item}


def as_text(value: Any, where: str) -> str:
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, str):
        raise BadRow(f"{where} has {reprlib.repr(value)} in place of text")
    if broken := re.search("[\ud800-\udfff]", value):
        raise BadRow(f"{where} has {broken[0]!a}, which is half of a character")
    return value


def decoded(value: Any, strict: bool = True) -> Any:
    """Tables often keep a nested column as a string of JSON. Unless `strict`, one that does not parse is text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return parse_json(value)
    except BadRow:
        if strict:
            raise
        return value


def first_of(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
