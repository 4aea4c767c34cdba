"""Reads the values in a row, as JSON, Arrow, pandas and CSV files hold them."""

import json
import os
import re
import reprlib
from typing import Any

from sp_train.data import limits
from sp_train.data.errors import BadRow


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


def as_flag(value: Any, key: str) -> bool:
    """A yes or no, which CSV files spell as text and pandas as a float."""
    spelling = str(value).strip().lower().removesuffix(".0")
    if spelling not in ("true", "false", "1", "0"):
        raise BadRow(f"`{key}` is {reprlib.repr(value)}, but a text is learnt or not. Make it 1 or 0, or remove it")
    return spelling in ("true", "1")


def without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all others in its column, as nulls, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071  (character by character is what is meant)
