"""A recipe: what to fine-tune, on what, and how. It is read from YAML, and the command's flags override it."""

import dataclasses
import runpy
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import PositiveFloat, PositiveInt
from transformers import TrainingArguments

from sp_train.data import DataOptions
from sp_train.errors import SequenceParallelError
from sp_train.validation import refuse_unknown, validated

ATTENTION_NAMES = ("sp_auto", "sp_ulysses", "sp_allgather", "sp_ring")
ModelPart = Literal["tower", "projector", "language_model"]
PARTS: tuple[ModelPart, ...] = typing.get_args(ModelPart)
TRAINING_FIELDS = {f.name: f.type for f in dataclasses.fields(TrainingArguments) if f.init}
_DATA_KEYS = [
    "train",
    "eval",
    *(f.name for f in dataclasses.fields(DataOptions) if f.name != "preference"),
]
_MOVED = {"output_dir": "output", "deepspeed": "deepspeed"}  # TrainingArguments fields that are top-level keys


class RecipeError(SequenceParallelError):
    """The recipe, the flags or the output folder cannot be used as they are."""


_refuse_unknown = partial(refuse_unknown, error=RecipeError)


@dataclass(frozen=True)
class Recipe:
    """docs/finetune.md explains each of these."""

    model: str = ""
    output: Path = Path()
    train_data: list[str] = field(default_factory=list)
    eval_data: list[str] = field(default_factory=list)
    data_options: DataOptions = field(default_factory=DataOptions)
    size: int | None = None
    attention: str = "sp_auto"
    deepspeed: str | dict[str, Any] = "zero2"
    sp_train: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] | None = None
    freeze_vision: bool = False
    trust_remote_code: bool = False
    training: dict[str, Any] = field(default_factory=dict)
    config_overrides: dict[str, Any] | None = None
    qlora: dict[str, Any] | None = None
    dpo: dict[str, Any] | None = None
    micro_batch_tokens: PositiveInt | None = None
    save_minutes: PositiveFloat | None = None
    ep_size: PositiveInt = 1
    freeze: list[ModelPart] = field(default_factory=list)
    learning_rates: dict[ModelPart, PositiveFloat] = field(default_factory=dict)
    early_stopping: PositiveInt | None = None
    adapters: str | None = None
    evaluation: dict[str, Any] = field(default_factory=dict)

    @property
    def freezes_tower(self) -> bool:
        return self.freeze_vision or "tower" in self.freeze

    def register_adapters(self) -> None:
        """Runs the user's file of `sp_train.register_adapter` calls, if there is one. Call it on every rank."""
        if self.adapters:
            runpy.run_path(self.adapters)


_TOP_LEVEL: dict[str, Any] = {
    **{f.name: f.type for f in dataclasses.fields(Recipe) if "data" not in f.name},
    "data": dict[str, Any],
}


def read_recipe(
    path: str | None,
    overrides: Mapping[str, Any],
    needs: Collection[str] = ("model", "data", "output"),
    defaults: dict[str, Any] | None = None,
) -> Recipe:
    """The recipe in the YAML file `path`, if any, between `defaults` and `overrides`. It must have `needs`."""
    values = _merged(_merged(defaults or {}, _read_file(Path(path)) if path else {}), _spelled_out(overrides))
    where = path or "the flags"
    for key in values.keys() - _TOP_LEVEL.keys():
        for section, keys in (("training", TRAINING_FIELDS.keys() - _MOVED.keys()), ("data", _DATA_KEYS)):
            if key in keys:
                raise RecipeError(f'"{key}" in {where} belongs under "{section}:".')
    _refuse_unknown(values, [*_TOP_LEVEL, "extends"], where)
    values = {key: _converted(value, _TOP_LEVEL[key], key) for key, value in values.items() if value is not None}

    data = values.pop("data", {})
    _refuse_unknown(data, _DATA_KEYS, f'"data:" of {where}')
    for key in needs:
        if not (data.get("train") if key == "data" else values.get(key)):
            raise RecipeError(f'No {key} is given. Pass --{key}, or set "{key}:" in a recipe.')
    if "adapters" in values and not Path(values["adapters"]).is_file():
        raise RecipeError(f"--adapters {values['adapters']} is no file.")
    if values.get("attention", "sp_auto") not in ATTENTION_NAMES:
        raise RecipeError(f"attention={values['attention']!r} is not one of {', '.join(ATTENTION_NAMES)}.")
    if values.get("ep_size", 1) > 1 and "deepspeed" in values:
        raise RecipeError(
            "ep_size divides the experts under FSDP2, which takes the place of DeepSpeed's ZeRO. Leave out one of "
            '--ep-size and --deepspeed. "deepspeed: null" undoes that of an extended recipe.'
        )

    values["training"] = _training(values.get("training", {}), f'"training:" of {where}')
    values["output"] = values.get("output", Path()).expanduser()
    if "lora" in values:
        values["lora"] = lora_fields(values["lora"], f'"lora:" of {where}')
    if "dpo" in values:
        values["dpo"], data["preference"] = _dpo(values["dpo"], f'"dpo:" of {where}'), True
    train, held_out = (_sources(data.pop(key, None), key) for key in ("train", "eval"))
    return Recipe(train_data=train, eval_data=held_out, data_options=DataOptions(**data), **values)


def _read_file(path: Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in extended_by:
        raise RecipeError(f'{path} extends itself. Remove one "extends:".')
    try:
        values = yaml.load(path.read_bytes(), _Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise RecipeError(f"Cannot read the recipe {path}: {error}") from error
    if not isinstance(values, dict):
        raise RecipeError(f'{path} is not a recipe: it should hold keys such as "model:" and "data:".')
    for key in ("deepspeed", "adapters"):
        if isinstance(name := values.get(key), str) and (path.parent / name).is_file():
            values[key] = str(path.parent / name)
    base = values.pop("extends", None)
    inherited = _read_file(path.parent / str(base), (*extended_by, path.resolve())) if base else {}
    return _merged(inherited, _spelled_out(values))


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML keeps the last of two equal keys, so a second "training:" would silently drop the first.
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.YAMLError(f'"{key.value}" is given a second time on line {key.start_mark.line + 1}.')
        return super().construct_mapping(node, deep)


def _spelled_out(values: Mapping[str, Any]) -> dict[str, Any]:
    """Expands `data: FILE` and switches such as `lora: true`, so that they merge with the long forms."""
    values = dict(values)
    if isinstance(values.get("data"), str | list):
        values["data"] = {"train": values["data"]}
    for key in ("lora", "qlora", "dpo"):
        if isinstance(values.get(key), bool):
            values[key] = {} if values[key] else None
    return values


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    sections = [key for key in changes if isinstance(base.get(key), dict) and isinstance(changes[key], dict)]
    return base | changes | {key: _merged(base[key], changes[key]) for key in sections}


def _converted(value: Any, kind: Any, name: str) -> Any:
    """Flags are all strings, and to YAML `1e-5` is a string and `no` is False: the declared type decides."""
    choices = typing.get_args(kind) or (kind,)
    if value is False and str in choices and bool not in choices:
        return "no"
    return validated(value, kind, name, strict=False, error=RecipeError)


def _sources(value: Any, key: str) -> list[str]:
    return _converted([value] if isinstance(value, str) else value or [], list[str], f"data.{key}")


def _training(values: dict[str, Any], where: str) -> dict[str, Any]:
    _refuse_unknown(values, TRAINING_FIELDS, where)
    if moved := values.keys() & _MOVED.keys():
        key = min(moved)
        raise RecipeError(f'Set "{_MOVED[key]}:" at the top of the recipe, in place of "{key}" in {where}.')
    return {key: _converted(value, TRAINING_FIELDS[key], key) for key, value in values.items()}


def _dpo(values: dict[str, Any], where: str) -> dict[str, Any]:
    _refuse_unknown(values, ["beta"], where)
    return {"beta": _converted(values.get("beta", 0.1), PositiveFloat, "dpo.beta")}


def lora_fields(values: dict[str, Any], where: str = '"lora:"') -> dict[str, Any]:
    """The arguments of peft's `LoraConfig`: `values`, checked, over our defaults."""
    from peft import LoraConfig  # a second or two that full fine-tuning can save

    _refuse_unknown(values, [f.name for f in dataclasses.fields(LoraConfig)], where)
    numbers = {"r": PositiveInt, "lora_alpha": int | float, "lora_dropout": float}
    values = {key: _converted(value, numbers.get(key, Any), f"lora.{key}") for key, value in values.items()}
    rank = values.get("r", 16)
    values = {"r": rank, "lora_alpha": 2 * rank, "task_type": "CAUSAL_LM"} | values
    try:
        LoraConfig(**values)
    except (TypeError, ValueError) as error:
        raise RecipeError(f"{where} is not valid: {error}") from error
    return values
