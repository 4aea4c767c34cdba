"""The `TrainingArguments` of a run, with defaults that suit long sequences."""

from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from sp_train.comm.device import device_type
from sp_train.finetune.engine import has_bf16
from sp_train.finetune.fields import FIXED, honoured
from sp_train.finetune.optimizer import MUON
from sp_train.finetune.recipe import Recipe, RecipeError

_DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 1,
    "activation_checkpointing": True,
    "logging_steps": 1,
    "logging_nan_inf_filter": False,  # it would wait for the device, to look at a loss that is not logged
    "include_num_input_tokens_seen": "non_padding",
    "save_steps": 100,
    "save_total_limit": 2,
}
_NEEDING_EVALUATION = ("do_eval", "eval_on_start", "load_best_model_at_end", "metric_for_best_model")
_SCHEDULES_BY_METRIC = ("reduce_lr_on_plateau", "greedy")


def with_defaults(
    recipe: Recipe, training: dict[str, Any], trains_adapter: bool, can_checkpoint: bool
) -> dict[str, Any]:
    """The fields that the user chose in `training`, checked, over our defaults."""
    training, kind = honoured(training), device_type()
    if training.get("use_cpu", kind == "cpu") != (kind == "cpu"):
        raise RecipeError("use_cpu cannot be used: the device is found by itself. DS_ACCELERATOR=cpu picks the CPU.")

    defaults = _DEFAULTS | _evaluation_defaults(recipe, training)
    defaults |= {"learning_rate": 1e-4 if trains_adapter else 1e-5, "use_cpu": kind == "cpu"}
    defaults["bf16"] = not training.get("fp16") and has_bf16(kind)
    if kind == "npu":
        defaults["optim"] = "adamw_torch"  # needs no fused kernel
    if training.get("optim") == MUON:
        defaults["max_grad_norm"] = 0.0
    if "gradient_checkpointing" in training or not can_checkpoint:  # the older name would lose to the newer one
        del defaults["activation_checkpointing"]
    values = defaults | training

    if not can_checkpoint and (values.get("activation_checkpointing") or values.get("gradient_checkpointing")):
        raise RecipeError(f"transformers has no activation checkpointing for {recipe.model}. Leave it out.")
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        if values[name] < 1:
            raise RecipeError(f"{name}={values[name]} is not valid. Set it to 1 or more.")
    if values.get("max_steps") == 0 or values["num_train_epochs"] <= 0:
        raise RecipeError("The run would have no steps. Set max_steps or num_train_epochs above 0.")
    if recipe.data_options.streaming and values.get("max_steps", 0) <= 0:
        raise RecipeError("A streamed data set has no length, so the run needs one. Pass --max-steps.")
    if recipe.data_options.streaming and recipe.micro_batch_tokens:
        raise RecipeError("--micro-batch-tokens needs the samples' lengths ahead, which a stream lacks. Use --pack.")
    if values.get("fp16") and recipe.ep_size == 1 and not get_accelerator().is_fp16_supported():
        raise RecipeError("DeepSpeed has no fp16 on this device. Leave it out, or pass --bf16.")
    if recipe.dpo and values.get("label_smoothing_factor"):
        raise RecipeError("label_smoothing_factor belongs to the supervised loss, and not to DPO's. Leave it out.")
    if values.get("dataloader_persistent_workers") and not values.get("dataloader_num_workers"):
        raise RecipeError("dataloader_persistent_workers needs workers. Pass --dataloader-num-workers.")
    if values.get("load_best_model_at_end") and values.get("save_only_model"):
        raise RecipeError("load_best_model_at_end reads what save_only_model leaves out. Leave out one of the two.")

    if recipe.micro_batch_tokens:  # the Trainer counts one micro-batch for each sample, the most that a step can need
        values["gradient_accumulation_steps"] *= values["per_device_train_batch_size"]
        values["per_device_train_batch_size"] = 1
    return values


def _evaluation_defaults(recipe: Recipe, training: dict[str, Any]) -> dict[str, Any]:
    needing = [name for name in _NEEDING_EVALUATION if training.get(name)]
    by_metric = training.get("save_strategy") == "best" or training.get("lr_scheduler_type") in _SCHEDULES_BY_METRIC
    is_off = training.get("do_eval") is False or training.get("eval_strategy") == "no"
    if not recipe.eval_data:
        if needing or by_metric or recipe.early_stopping or training.get("eval_strategy", "no") != "no":
            raise RecipeError("These settings need an evaluation, but there is nothing to evaluate. Pass --eval-data.")
        return {}
    if is_off:
        if by_metric or recipe.early_stopping or training.get("eval_strategy", "no") != "no":
            raise RecipeError("These settings need an evaluation, which do_eval or eval_strategy has switched off.")
        return {}
    eval_steps = training.get("save_steps") or _DEFAULTS["save_steps"]
    defaults: dict[str, Any] = {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": eval_steps}
    if by_metric or recipe.early_stopping:
        defaults["metric_for_best_model"] = "loss"
    if recipe.early_stopping:
        defaults["load_best_model_at_end"] = True
    return defaults


def training_arguments(recipe: Recipe, values: dict[str, Any], config: dict[str, Any] | None) -> TrainingArguments:
    """Under ZeRO-3, weights that load while the result is alive are partitioned as they load."""
    fields = {name: value for name, (value, _) in FIXED.items() if value is not None} | values
    if not values.get("dataloader_num_workers"):
        del fields["dataloader_multiprocessing_context"]
    if values.get("optim") == MUON:  # the Trainer has no such name, and AdamW takes the weights that are no matrices
        fields["optim"] = "adamw_torch"
    zero = {key: value for key, value in (config or {}).get("zero_optimization", {}).items() if value != "auto"}
    try:
        DeepSpeedZeroConfig(**zero)
        args = TrainingArguments(output_dir=str(recipe.output), deepspeed=config, **fields)
        _try_out(args)
    except (TypeError, ValueError, RuntimeError, ImportError) as error:
        raise RecipeError(f"The training settings are not valid: {error}") from error
    if config and (mismatches := args.hf_deepspeed_config.mismatches):
        raise RecipeError("\n".join(['Set these values of the DeepSpeed config to "auto":', *mismatches]))
    return args


def _try_out(args: TrainingArguments) -> None:
    """Makes what the Trainer would make only after the weights have loaded: optimizer, schedule and loggers."""
    kind, options = Trainer.get_optimizer_cls_and_kwargs(args)
    optimizer = kind([torch.zeros(1, requires_grad=True, device=args.device)], **options)
    get_scheduler(args.lr_scheduler_type, optimizer, 0, 1, args.lr_scheduler_kwargs)
    for callback in get_reporting_integration_callbacks(args.report_to):
        callback()
