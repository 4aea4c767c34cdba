"""A recipe's `config_overrides`: changes to the model's config, as if its config.json had been edited."""

import typing
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from sp_train.errors import suggest
from sp_train.models.loading.errors import LoadError
from sp_train.validation import refuse_unknown, validated

_ROPE_TYPES = ["default", *ROPE_INIT_FUNCTIONS]
_ROPE_FIELDS = typing.get_type_hints(RopeParameters)


def overridden(config: PreTrainedConfig, overrides: dict[str, Any] | None) -> PreTrainedConfig:
    """A new config, checked by its own class. A field of the language model need not be put under `text_config`."""
    if not overrides:
        return config
    values = config.to_dict()
    _apply(config, values, overrides, "config_overrides")
    try:
        return type(config).from_dict(values)
    except Exception as error:  # the configs' validators raise classes of their own
        raise LoadError(f"config_overrides does not give a valid {type(config).__name__}: {error}") from error


def _apply(config: PreTrainedConfig, values: dict[str, Any], changes: dict[str, Any], where: str) -> None:
    text = values.get("text_config") or {}
    for given, value in changes.items():
        key = config.attribute_map.get(given, given)
        # Model cards still give the names that transformers had before rope_parameters.
        if key == "rope_scaling":
            key = "rope_parameters"
        elif key == "rope_theta":
            key, value = "rope_parameters", {"rope_theta": value}
        refuse_unknown([key], [*values, *text], where, error=LoadError)
        if key in text:
            _apply(config.text_config, text, {key: value}, where)
        if key not in values:
            continue
        name, part = f"{where}.{key}", getattr(config, key)
        if isinstance(part, PreTrainedConfig):
            _apply(part, values[key], _as(value, dict, name), name)
        elif key == "rope_parameters":
            values[key] = _rope(values[key] or {}, value, getattr(config, "max_position_embeddings", None), name)
        else:
            values[key] = _as(value, float | None, name) if isinstance(part, float) else value


def _rope(own: dict[str, Any], changes: Any, positions: int | None, where: str) -> dict[str, Any]:
    """`changes` over the model's `own` parameters, so that its base frequency and multimodal sections stay."""
    changes = {"rope_type" if key == "type" else key: value for key, value in _as(changes, dict, where).items()}
    if any(isinstance(value, dict) for value in own.values()):
        refuse_unknown(changes, own, f"{where}, which this model sets for each kind of layer", error=LoadError)
        return own | {kind: _rope(own[kind] or {}, new, positions, f"{where}.{kind}") for kind, new in changes.items()}

    refuse_unknown(changes, [*_ROPE_FIELDS, *own], where, error=LoadError)
    merged = {key: value for key, value in own.items() if key != "type"}
    merged |= {key: _as(value, _ROPE_FIELDS.get(key, Any), f"{where}.{key}") for key, value in changes.items()}
    if (kind := changes.get("rope_type", "default")) not in _ROPE_TYPES:
        raise LoadError(f"{where}.rope_type={kind!r} is unknown.{suggest(str(kind), _ROPE_TYPES)}")
    if changes.get("factor") and merged.get("rope_type", "default") == "default":
        raise LoadError(f"{where}.factor does nothing without a rope_type, such as yarn or linear.")
    if kind in ("yarn", "llama3", "longrope"):  # transformers would take the new max_position_embeddings for this
        merged.setdefault("original_max_position_embeddings", positions)
    return {key: value for key, value in merged.items() if value is not None}


def _as(value: Any, kind: Any, name: str) -> Any:
    return validated(value, kind, name, strict=False, error=LoadError)  # to YAML, 1e6 is a string
