"""Every field of `TrainingArguments`, sorted into those that are tested to work and those that are refused.

A field that a newer transformers brings is in neither list. It is refused too, and a test names it.
"""

from typing import Any

from sp_train.errors import suggest
from sp_train.finetune.recipe import RecipeError

# These shape the trained weights, so they are part of what makes two commands the same run.
AFFECTS_WEIGHTS = frozenset(
    """num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args
    weight_decay adam_beta1 adam_beta2 adam_epsilon average_tokens_across_devices max_grad_norm label_smoothing_factor
    bf16 fp16 tf32 use_liger_kernel liger_kernel_config load_best_model_at_end metric_for_best_model greater_is_better
    full_determinism seed data_seed dataloader_drop_last train_sampling_strategy""".split()  # noqa: SIM905
)
# These leave the weights as they are, and may change when a run goes on. A step's samples are kept in another way.
MAY_CHANGE = frozenset(
    """per_device_train_batch_size gradient_accumulation_steps activation_checkpointing activation_checkpointing_kwargs
    gradient_checkpointing gradient_checkpointing_kwargs torch_compile torch_empty_cache_steps use_cpu ddp_timeout
    logging_strategy logging_steps logging_first_step log_on_each_node include_num_input_tokens_seen log_level
    log_level_replica disable_tqdm skip_memory_metrics report_to run_name project trackio_space_id trackio_bucket_id
    trackio_static_space_id do_eval eval_strategy eval_steps eval_delay eval_on_start per_device_eval_batch_size
    save_only_model save_strategy save_steps save_total_limit resume_from_checkpoint push_to_hub hub_token
    hub_private_repo hub_model_id hub_revision dataloader_num_workers dataloader_pin_memory
    dataloader_persistent_workers dataloader_prefetch_factor""".split()  # noqa: SIM905
)
# These tune something that this command does not use, such as DDP or gathered logits. Copied settings often have them.
UNUSED = frozenset(
    """prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps include_for_metrics
    batch_eval_metrics hub_always_push restore_callback_states_from_checkpoint length_column_name local_rank
    ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
    logging_nan_inf_filter""".split()  # noqa: SIM905
)
_OWN_ENGINE = "this command trains with DeepSpeed, and sets up FSDP by itself for --ep-size"
_OWN_COMPILE = "the setting `compile` chooses that"
# name: (the one value that works, why)
FIXED: dict[str, tuple[Any, str]] = {
    "accelerator_config": (None, "this command divides the batches among the groups itself"),
    "auto_find_batch_size": (False, "one rank that retries with a smaller batch would leave the others waiting"),
    "bf16_full_eval": (False, "evaluation uses the weights as they are trained, so set bf16"),
    "dataloader_in_order": (True, "a resumed run could not tell which samples it has seen"),
    "dataloader_multiprocessing_context": ("fork", "other workers would die of the signal that asks for a checkpoint"),
    "ddp_backend": (None, "the backend follows from the device"),
    "debug": (None, "its hooks read every weight, and a rank holds only a share of them"),
    "do_predict": (False, "`sp-train evaluate` writes predictions"),
    "do_train": (True, "this command trains, and `sp-train evaluate` only evaluates"),
    "enable_jit_checkpoint": (False, "SIGTERM and SIGUSR1 always save a checkpoint"),
    "fp16_full_eval": (False, "evaluation uses the weights as they are trained, so set fp16"),
    "fsdp": (None, _OWN_ENGINE),
    "fsdp_config": (None, _OWN_ENGINE),
    "hub_strategy": ("end", "only the final model is uploaded"),
    "ignore_data_skip": (False, "a resumed run would repeat samples and lose others"),
    "label_names": (["labels"], "the data reader names the labels"),
    "neftune_noise_alpha": (None, "its noise would be scaled by a rank's length, not by the sequence's"),
    "optim_target_modules": (None, "GaLore and APOLLO need whole matrices, and a rank holds only a share of them"),
    "parallelism_config": (None, "it would shard the model a second time, and --size takes its place"),
    "remove_unused_columns": (False, "the collator needs every column"),
    "save_on_each_node": (False, "checkpoints go to one folder that all nodes share"),
    "torch_compile_backend": (None, _OWN_COMPILE),
    "torch_compile_mode": (None, _OWN_COMPILE),
    "use_cache": (False, "training needs no cache, and the saved model keeps the base's own setting"),
}


def honoured(training: dict[str, Any]) -> dict[str, Any]:
    """Those of the user's fields that have an effect. Refuses any that cannot be honoured."""
    for name, value in training.items():
        if name in FIXED:
            allowed, reason = FIXED[name]
            if (value or None) != (allowed or None):
                raise RecipeError(f"{name}={value!r} cannot be used: {reason}. Leave it out.")
        elif name not in AFFECTS_WEIGHTS | MAY_CHANGE | UNUSED:
            raise RecipeError(f"{name} has not been tested with this command. Leave it out.")
    strategies = ("random", "sequential")
    if (strategy := training.get("train_sampling_strategy", "random")) not in strategies:
        raise RecipeError(
            f"train_sampling_strategy={strategy!r} cannot be used.{suggest(strategy, strategies)} To even out lengths, "
            "use --micro-batch-tokens."
        )
    return {name: value for name, value in training.items() if name in AFFECTS_WEIGHTS | MAY_CHANGE}
