"""The DeepSpeed config of a run: the built-in ones, and a user's own made to agree with the recipe."""

import copy
import json
from pathlib import Path
from typing import Any

import deepspeed
from torch import nn

from sp_train.comm.groups import Group
from sp_train.errors import suggest
from sp_train.finetune.recipe import RecipeError
from sp_train.settings import read_config
from sp_train.trainers.deepspeed import MICRO, TOTAL, check_batch_size
from sp_train.trainers.zero_config import zero_config

# Values that both a DeepSpeed config and TrainingArguments hold.
_SHARED = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
}
_PRECISION = ("bf16", "fp16", "data_types", "torch_autocast")
# The files of the same names in configs/ are copies of these, and an install has none.
BUILT_IN = {"zero2": zero_config(2), "zero3": zero_config(3), "zero3-offload": zero_config(3, offload=True)}


def engine_config(source: str | dict[str, Any]) -> dict[str, Any]:
    """A fresh copy of the config that `source` is, names or points to, with the default where it is silent."""
    if isinstance(source, str):
        if source not in BUILT_IN and not Path(source).exists():
            raise RecipeError(f"deepspeed={source!r} is neither a file nor a name.{suggest(source, list(BUILT_IN))}")
        source = BUILT_IN.get(source) or read_config(source)
    config = copy.deepcopy(BUILT_IN["zero2"] | source)
    if zero_stage(config) == 3:  # or the final model could not be saved
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    return config


def zero_stage(config: dict[str, Any]) -> int:
    return config.get("zero_optimization", {}).get("stage", 0)


def take_shared_values(config: dict[str, Any], training: dict[str, Any], group: Group) -> dict[str, Any]:
    """`training`, plus what `config` fixes. `config` is left with "auto" there, so that each value has one home.

    The Trainer would report a disagreement too, but only after the weights have loaded.
    """
    training = dict(training)
    for path, name in _SHARED.items():
        *parents, key = path.split(".")
        section = config
        for parent in parents:
            section = section.get(parent, {})
        if (value := section.get(key, "auto")) == "auto":
            continue
        if training.setdefault(name, value) != value:
            raise RecipeError(
                f'{name}={training[name]} disagrees with "{path}": {json.dumps(value)} in the DeepSpeed config. '
                'Set the latter to "auto".'
            )
        section[key] = "auto"

    total, config[TOTAL] = config[TOTAL], "auto"
    micro, steps = training.get("per_device_train_batch_size"), training.get("gradient_accumulation_steps")
    check_batch_size(total, micro, steps, group)
    if isinstance(total, int) and not (micro and steps):  # the total decides the factor that is still open
        missing = "per_device_train_batch_size" if steps else "gradient_accumulation_steps"
        training[missing] = total // ((micro or steps or 1) * group.count)
    return training


def frozen_engine(model: nn.Module, config: dict[str, Any]) -> nn.Module:
    """An engine with no optimizer, which holds `model` as the run's `config` holds the model that is trained."""
    zero: dict[str, Any] = {"stage": 0}
    if zero_stage(config) == 3:
        zero = {key: value for key, value in config["zero_optimization"].items() if value != "auto"}
        zero.pop("offload_optimizer", None)
    precision: dict[str, Any] = {key: config[key] for key in _PRECISION if key in config}
    engine, *_ = deepspeed.initialize(model=model, config=precision | {MICRO: 1, "zero_optimization": zero})
    engine.eval()
    return engine
