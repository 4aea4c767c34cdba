"""The `TrainingArguments` of a run: defaults that suit long sequences, and the few fields that cannot be had."""

from typing import Any

import torch
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from transformers import TrainingArguments

from sp_train.comm.device import device_type
from sp_train.finetune.recipe import Recipe, RecipeError

_DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 1,
    "activation_checkpointing": True,
    "logging_steps": 1,
    "logging_nan_inf_filter": False,  # a loss that is not finite should show
    "include_num_input_tokens_seen": "non_padding",
    "save_steps": 100,
    "save_total_limit": 2,
    "label_names": ["labels"],
}
# name: (the one value that works, why)
_FIXED: dict[str, tuple[Any, str]] = {
    "auto_find_batch_size": (False, "one rank that retries with a smaller batch would leave the others waiting"),
    "dataloader_in_order": (True, "a resumed run could not tell which samples it has seen"),
    "enable_jit_checkpoint": (False, "SIGTERM and SIGUSR1 always save a checkpoint"),
    "fsdp": (None, "this command trains with DeepSpeed, and sets up FSDP by itself for --ep-size"),
    "hub_strategy": ("end", "only the final model is uploaded"),
    "neftune_noise_alpha": (None, "its noise would be scaled by a rank's length, not by the sequence's"),
    "remove_unused_columns": (False, "the collator needs every column"),
    "save_on_each_node": (False, "checkpoints go to one folder that all nodes share"),
}


def with_defaults(recipe: Recipe, training: dict[str, Any], trains_adapter: bool) -> dict[str, Any]:
    """Every field that differs from the stock default. `training` holds those that the user chose."""
    kind = device_type()
    fixed = _FIXED | {"use_cpu": (kind == "cpu", "the device is found by itself; DS_ACCELERATOR=cpu picks the CPU")}
    for name, (value, reason) in fixed.items():
        if (training.get(name, value) or None) != (value or None):
            raise RecipeError(f"{name}={training[name]!r} cannot be used: {reason}. Leave it out.")

    if training.get("train_sampling_strategy", "random") not in ("random", "sequential"):
        raise RecipeError(
            'train_sampling_strategy must be "random" or "sequential". To even out lengths, use --micro-batch-tokens.'
        )

    defaults = _DEFAULTS | {
        "learning_rate": 1e-4 if trains_adapter else 1e-5,
        "bf16": not training.get("fp16") and _has_bf16(kind),
    }
    if kind == "npu":
        defaults["optim"] = "adamw_torch"  # needs no fused kernel
    if "gradient_checkpointing" in training:  # the older name loses to the newer one when both are set
        del defaults["activation_checkpointing"]
    if training.get("dataloader_num_workers"):
        defaults["dataloader_multiprocessing_context"] = "fork"  # see stopping.py
    if recipe.eval_data:
        eval_steps = training.get("save_steps") or _DEFAULTS["save_steps"]
        defaults |= {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": eval_steps}
    elif training.get("eval_strategy", "no") != "no" or training.get("eval_on_start"):
        raise RecipeError("Evaluation is switched on, but there is nothing to evaluate on. Pass --eval-data.")
    if recipe.data_options.streaming and training.get("max_steps", 0) <= 0:
        raise RecipeError("A streamed data set has no length, so the run needs one. Pass --max-steps.")
    if recipe.data_options.streaming and recipe.micro_batch_tokens:
        raise RecipeError("--micro-batch-tokens needs the samples' lengths ahead, which a stream lacks. Use --pack.")
    if recipe.dpo and training.get("label_smoothing_factor"):
        raise RecipeError("label_smoothing_factor belongs to the supervised loss, and not to DPO's. Leave it out.")

    values: dict[str, Any] = defaults | training | {name: value for name, (value, _) in fixed.items()}
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        if values[name] < 1:
            raise RecipeError(f"{name}={values[name]} is not valid. Set it to 1 or more.")
    if values.get("max_steps") == 0 or values["num_train_epochs"] <= 0:
        raise RecipeError("The run would have no steps. Set max_steps or num_train_epochs above 0.")
    if recipe.micro_batch_tokens:  # the Trainer counts one micro-batch for each sample, the most that a step can need
        values["gradient_accumulation_steps"] *= values["per_device_train_batch_size"]
        values["per_device_train_batch_size"] = 1
    return values


def _has_bf16(device: str) -> bool:
    if device == "cuda":  # older cards only emulate it, and no fused attention kernel takes it there
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device != "cpu" and getattr(torch, device).is_bf16_supported()


def training_arguments(recipe: Recipe, values: dict[str, Any], config: dict[str, Any] | None) -> TrainingArguments:
    """Under ZeRO-3, weights that load while the result is alive are partitioned as they load."""
    zero = {key: value for key, value in (config or {}).get("zero_optimization", {}).items() if value != "auto"}
    try:
        DeepSpeedZeroConfig(**zero)
        args = TrainingArguments(output_dir=str(recipe.output), deepspeed=config, **values)
    except (TypeError, ValueError) as error:
        raise RecipeError(f"The training settings are not valid: {error}") from error
    if config and (mismatches := args.hf_deepspeed_config.mismatches):
        raise RecipeError("\n".join(['Set these values of the DeepSpeed config to "auto":', *mismatches]))
    # Accelerate would join the groups' batches on rank 0 and cut them up again, which fails on unequal lengths.
    args.accelerator_config.dispatch_batches = False
    return args
