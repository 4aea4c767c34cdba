"""Starts the job, and makes its DeepSpeed config: a built-in one, or a user's own made to agree with the recipe."""

import copy
import json
import logging
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d
import transformers
from torch import nn

import sp_train
from sp_train.comm.device import backend_name
from sp_train.comm.groups import Group
from sp_train.comm.launch import join
from sp_train.errors import suggest
from sp_train.finetune.recipe import Recipe, RecipeError
from sp_train.settings import parse_settings, read_config
from sp_train.trainers.deepspeed import MICRO, TOTAL, check_batch_size
from sp_train.trainers.zero_config import with_fp32_gradients, zero_config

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
_PRECISION = ("bf16", "fp16", "torch_autocast")
# The files of the same names in configs/ are copies of these, and an install has none.
BUILT_IN = {"zero2": zero_config(2), "zero3": zero_config(3), "zero3-offload": zero_config(3, offload=True)}
_DEFAULT = {key: value for key, value in BUILT_IN["zero2"].items() if key != "data_types"}  # that one goes by the stage


def start_job(recipe: Recipe, config: dict[str, Any] | None) -> None:
    """Joins the other ranks, enables sp_train as the recipe says, and starts DeepSpeed if there is a `config`."""
    options = recipe.sp_train | ({} if recipe.size is None else {"size": recipe.size})
    if "ddp_timeout" in recipe.training:
        options.setdefault("timeout", recipe.training["ddp_timeout"])
    if recipe.training.get("full_determinism"):
        options.setdefault("deterministic", True)
    settings = parse_settings(config or {}, options)
    # Hiding the GPUs is no way to choose the CPU: the deepspeed launcher shows them again.
    join(settings.timeout, cpu=os.environ.get("DS_ACCELERATOR") == "cpu")
    if dist.get_rank() > 0:  # the same words from every rank would bury them
        logging.getLogger("sp_train").setLevel(logging.WARNING)
        transformers.logging.disable_progress_bar()
    settings.group_size(dist.get_world_size(), "with --size")
    sp_train.enable(config, **options)
    recipe.register_adapters()
    if config:
        import deepspeed  # slow to import

        # On CPUs this operator would be compiled first, for over a minute, and it assumes that there is one node.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(backend_name())
        # The engine talks over its own copy of the world, which starts with torch's default timeout, not ours.
        set_timeout(deepspeed.utils.groups._clone_world_group(), settings.timeout)


def has_bf16(device: str) -> bool:
    if device == "cuda":  # older cards only emulate it, and no fused attention kernel takes it there
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device != "cpu" and getattr(torch, device).is_bf16_supported()


def set_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(timedelta(seconds=seconds), group)


def engine_config(source: str | dict[str, Any]) -> dict[str, Any]:
    """A fresh copy of the config that `source` is, names or points to, with the default where it is silent."""
    if isinstance(source, str):
        if source not in BUILT_IN and not Path(source).exists():
            raise RecipeError(f"deepspeed={source!r} is neither a file nor a name.{suggest(source, list(BUILT_IN))}")
        source = BUILT_IN.get(source) or read_config(source)
    config = copy.deepcopy(with_fp32_gradients(_DEFAULT | source))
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
    import deepspeed

    zero: dict[str, Any] = {"stage": 0}
    if zero_stage(config) == 3:
        zero = {key: value for key, value in config["zero_optimization"].items() if value != "auto"}
        zero.pop("offload_optimizer", None)
    precision: dict[str, Any] = {key: config[key] for key in _PRECISION if key in config}
    engine, *_ = deepspeed.initialize(model=model, config=precision | {MICRO: 1, "zero_optimization": zero})
    engine.eval()
    return engine
