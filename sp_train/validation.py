"""Checks an option against its declared type: for the settings, the data options and the recipes alike."""

import dataclasses
from collections.abc import Collection
from functools import cache
from typing import Any

import pydantic

from sp_train.errors import SequenceParallelError, suggest

Error = type[SequenceParallelError]
_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


def validated(value: Any, kind: Any, name: str, *, strict: bool = True, error: Error = SequenceParallelError) -> Any:
    """`value` as the type `kind`. Unless `strict`, text is converted, as flags and YAML's `1e-5` need."""
    try:
        return _adapter(kind).validate_python(value, strict=strict or None)
    except pydantic.ValidationError as failure:
        raise error(f"{name}={value!r} is not valid. {failure.errors()[0]['msg']}.") from None


def check_fields(options: Any, *, error: Error = SequenceParallelError) -> None:
    """Checks each field of a dataclass. Bounds and choices are part of its type, as in `PositiveInt | None`."""
    for field in dataclasses.fields(options):
        validated(getattr(options, field.name), field.type, field.name, error=error)


def refuse_unknown(
    given: Collection[Any], known: Collection[str], where: str, *, error: Error = SequenceParallelError
) -> None:
    for key in given:
        if key not in known:
            raise error(f"Unknown key {key!r} in {where}.{suggest(str(key), known)}")


@cache
def _adapter(kind: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(kind, config=_CONFIG)
