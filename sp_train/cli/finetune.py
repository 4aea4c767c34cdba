"""`sp-train finetune`: flags, which are a recipe's keys by other names."""

import argparse
import logging
import os
import sys
import traceback
import warnings
from typing import Any, NoReturn

import torch.distributed as dist
import yaml

from sp_train.data import DataOptions, add_data_arguments
from sp_train.errors import SequenceParallelError
from sp_train.finetune.recipe import ATTENTION_NAMES, TRAINING_FIELDS, RecipeError, read_recipe
from sp_train.hangs.watchdog import HangError

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
# flag: (its place in a recipe, how argparse reads it)
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--model": ("model", {"metavar": "M", "help": "a model or an adapter: its name on the Hub, or its folder"}),
    "--data": ("data.train", {"metavar": "FILE", "nargs": "+", "help": "the conversations to train on"}),
    "--eval-data": ("data.eval", {"metavar": "FILE", "nargs": "+", "help": "held-out conversations"}),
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
    "--trust-remote-code": ("trust_remote_code", {**_SWITCH, "help": "run code that comes with the model"}),
    "--timeout": ("sp_train.timeout", {"metavar": "SECONDS", "type": float, "help": "the longest wait for a rank"}),
}
_SHOWN = ("max_steps", "num_train_epochs", "learning_rate", "gradient_accumulation_steps", "save_steps")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE.yaml", help="settings, which the flags override")
    for flag, (key, options) in _FLAGS.items():
        parser.add_argument(flag, dest=f"recipe.{key}", default=argparse.SUPPRESS, **options)
    earlier = parser.add_mutually_exclusive_group()
    for name, summary in (
        ("resume", "go on although the run in DIR has finished, or had other settings"),
        ("overwrite", "delete the checkpoints and the model in DIR, and start anew"),
    ):
        earlier.add_argument(f"--{name}", dest="permission", action="store_const", const=name, help=summary)
    add_data_arguments(parser)

    training = parser.add_argument_group("training", "Every field of TrainingArguments is a flag. Among them:")
    for name, kind in TRAINING_FIELDS.items():
        if name != "deepspeed":
            bare: dict[str, Any] = {"nargs": "?", "const": "true"} if kind in (bool, bool | None) else {}
            training.add_argument(
                *dict.fromkeys(["--" + name.replace("_", "-"), "--" + name]),
                dest="recipe.output" if name == "output_dir" else f"recipe.training.{name}",
                default=argparse.SUPPRESS,
                metavar="N",
                help=None if name in _SHOWN else argparse.SUPPRESS,
                **bare,
            )


def run(args: argparse.Namespace) -> int:
    recipe = read_recipe(args.recipe, _overrides(args))
    from sp_train.finetune.run import finetune  # slow to import, so a misspelt key is reported first

    # DeepSpeed and Accelerate call collectives by their older names, which is nothing that a user can mend.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # The Trainer accumulates by itself, and Accelerate warns of that in every run.
    logging.getLogger("accelerate.accelerator").addFilter(lambda record: "steps mismatch" not in str(record.msg))
    try:
        code = finetune(recipe, args.permission)
    except HangError as error:
        _die(f"sp-train finetune: {error}\n")
    except SequenceParallelError:
        raise  # every rank has it, and all leave together
    except Exception:
        _die(f"Rank {os.environ.get('RANK', 0)} failed. {traceback.format_exc()}")
    dist.barrier()  # launchers kill the rest when one rank exits with a code, and rank 0 has the last word
    dist.destroy_process_group()
    return code


def _die(message: str) -> NoReturn:
    """The other ranks may be inside a collective, where an orderly shutdown would wait for them. A death wakes them."""
    sys.stdout.flush()
    sys.stderr.write(message)  # in one piece
    sys.stderr.flush()
    os._exit(1)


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
            place[key] = _structured(value, key) if section == ["training"] or key == "config_overrides" else value
    return overrides


def _structured(text: str, name: str) -> Any:
    """Lists, mappings and null are written as in YAML. The field's type converts everything else."""
    if text != "null" and not text.startswith(("[", "{")):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise RecipeError(f"Cannot read {name}={text}: {error}") from error
