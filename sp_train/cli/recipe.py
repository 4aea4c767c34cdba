"""A recipe on the command line, for every command that takes one. The flags are a recipe's keys by other names."""

import argparse
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from sp_train.data import DataOptions, add_data_arguments
from sp_train.finetune.output import saved_data_options
from sp_train.finetune.recipe import ATTENTION_NAMES, PARTS, TRAINING_FIELDS, Recipe, RecipeError, read_recipe

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}  # `--data A B` and `--data A --data B` say the same
# flag: (its place in a recipe, how argparse reads it)
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--model": ("model", {"metavar": "M", "help": "a model or an adapter: its name on the Hub, or its folder"}),
    "--data": ("data.train", {"metavar": "FILE", **_LIST, "help": "the conversations to train on"}),
    "--eval-data": ("data.eval", {"metavar": "FILE", **_LIST, "help": "held-out conversations"}),
    "--output": ("output", {"metavar": "DIR", "help": "the folder for checkpoints and the final model"}),
    "--size": ("size", {"metavar": "N", "help": "ranks that share one sequence (default: all)"}),
    "--attention": ("attention", {"choices": ATTENTION_NAMES, "help": "the strategy (default: sp_auto)"}),
    "--deepspeed": ("deepspeed", {"metavar": "JSON", "help": "a file, zero2 (the default), zero3 or zero3-offload"}),
    "--ep-size": ("ep_size", {"metavar": "N", "help": "ranks that divide the experts, under FSDP2 and not ZeRO"}),
    "--lora": ("lora", {**_SWITCH, "help": "train LoRA adapters on the language model"}),
    "--lora-rank": ("lora.r", {"metavar": "N", "help": "the same, with this rank (default: 16)"}),
    "--qlora": ("qlora", {**_SWITCH, "help": "LoRA on a language model that is held in 4 bits"}),
    "--dpo": ("dpo", {**_SWITCH, "help": "preference training, on rows with a chosen and a rejected answer"}),
    "--dpo-beta": ("dpo.beta", {"metavar": "BETA", "help": "the same, with this beta (default: 0.1)"}),
    "--config-overrides": ("config_overrides", {"metavar": "YAML", "help": "fields of the model's config to change"}),
    "--micro-batch-tokens": ("micro_batch_tokens", {"metavar": "N", "help": "regroup a step's samples to this budget"}),
    "--save-minutes": ("save_minutes", {"metavar": "N", "help": "also save when this long has passed"}),
    "--freeze-vision": ("freeze_vision", {**_SWITCH, "help": "leave the vision tower as it is"}),
    "--freeze": ("freeze", {**_LIST, "choices": PARTS, "help": "parts of the model to leave as they are"}),
    "--learning-rates": ("learning_rates", {"metavar": "YAML", "help": "for each part, as '{projector: 1e-3}'"}),
    "--early-stopping": ("early_stopping", {"metavar": "N", "help": "stop after N evaluations with no better one"}),
    "--adapters": ("adapters", {"metavar": "FILE", "help": "a Python file that calls sp_train.register_adapter"}),
    "--trust-remote-code": ("trust_remote_code", {**_SWITCH, "help": "run code that comes with the model"}),
    "--timeout": ("sp_train.timeout", {"metavar": "SECONDS", "type": float, "help": "the longest wait for a rank"}),
}
_SHOWN = ("max_steps", "num_train_epochs", "learning_rate", "gradient_accumulation_steps", "save_steps")


def is_recipe(word: str | None) -> bool:
    """For an argument that may also be a model or a data file."""
    return word is not None and word.lower().endswith((".yaml", ".yml"))


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that override a recipe. Call it last: a flag that the command already has stays the command's."""
    group = parser.add_argument_group("recipe", "These override the recipe's keys.")
    for flag, (key, options) in _FLAGS.items():
        with suppress(argparse.ArgumentError):
            group.add_argument(flag, dest=f"recipe.{key}", default=argparse.SUPPRESS, **options)
    add_data_arguments(parser)

    training = parser.add_argument_group("training", "Every field of TrainingArguments is a flag. Among them:")
    for name, kind in TRAINING_FIELDS.items():
        bare: dict[str, Any] = {"nargs": "?", "const": "true"} if kind in (bool, bool | None) else {}
        with suppress(argparse.ArgumentError):
            training.add_argument(
                *dict.fromkeys(["--" + name.replace("_", "-"), "--" + name]),
                dest="recipe.output" if name == "output_dir" else f"recipe.training.{name}",
                default=argparse.SUPPRESS,
                metavar="N",
                help=None if name in _SHOWN else argparse.SUPPRESS,
                **bare,
            )


def recipe_from(
    path: str | None,
    args: argparse.Namespace,
    needs: Collection[str] = ("model", "data", "output"),
    as_trained: bool = False,
    **keys: Any,
) -> Recipe:
    """The recipe in the file `path`, if any, under the flags. One that lacks a key of `needs` is refused.

    `keys` are those that the command reads in its own way, such as `model=` or `data=[...]`. None changes nothing.
    With `as_trained`, the media options of the run that saved the model hold where nothing else is said.
    """
    overrides = _overrides(args)
    if data := keys.pop("data", None):
        overrides.setdefault("data", {})["train"] = data
    overrides |= {key: value for key, value in keys.items() if value is not None}
    recipe = read_recipe(path, overrides, needs)
    if as_trained and (saved := saved_data_options(Path(recipe.model).expanduser())):
        return read_recipe(path, overrides, needs, defaults={"data": saved})
    return recipe


def _overrides(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, in the shape of a recipe."""
    overrides: dict[str, Any] = {}
    for name, value in sorted(vars(args).items()):
        if name in DataOptions.__dataclass_fields__:
            overrides.setdefault("data", {})[name] = value
        elif name in ("recipe.lora.r", "recipe.dpo.beta"):  # these switch their section on, unless a flag says no
            _, switch, key = name.split(".")
            if overrides.get(switch) is not False:
                overrides[switch] = {key: value}
        elif name.startswith("recipe."):
            *section, key = name.split(".")[1:]
            place = overrides.setdefault(section[0], {}) if section else overrides
            is_yaml = section == ["training"] or key in ("config_overrides", "learning_rates")
            place[key] = _structured(value, key) if is_yaml else value
    return overrides


def _structured(text: str, name: str) -> Any:
    """Lists, mappings and null are written as in YAML. The field's type converts everything else."""
    if text != "null" and not text.startswith(("[", "{")):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise RecipeError(f"Cannot read {name}={text}: {error}") from error
