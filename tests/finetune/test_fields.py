"""Each field of `TrainingArguments` is used in a run here, or is refused."""

import json
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import transformers
import yaml
from deepspeed.accelerator import get_accelerator
from transformers import AutoModelForCausalLM

from sp_train.finetune.fields import AFFECTS_WEIGHTS, FIXED, MAY_CHANGE, UNUSED, honoured
from sp_train.finetune.optimizer import ON_ZERO_PARTITIONS
from sp_train.finetune.recipe import TRAINING_FIELDS, RecipeError
from tests.finetune.jobs import succeed
from tests.finetune.lesson import assert_same_updates, checkpoints, in_turn, logged, parameters, weights

# Values other than the defaults, which must leave the lesson's weights as they are.
HARMLESS = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 4,
    "activation_checkpointing": True,
    "activation_checkpointing_kwargs": {"every_n_layers": 2},
    "torch_empty_cache_steps": 1,
    "use_cpu": True,
    "ddp_timeout": 500,
    "logging_strategy": "steps",
    "logging_steps": 1,
    "logging_first_step": True,
    "log_on_each_node": False,
    "include_num_input_tokens_seen": "all",
    "log_level": "error",
    "log_level_replica": "error",
    "disable_tqdm": True,
    "skip_memory_metrics": False,
    "report_to": [],
    "run_name": "lesson",
    "project": "school",
    "trackio_space_id": "a/b",
    "trackio_bucket_id": "a/c",
    "trackio_static_space_id": "a/d",
    "do_eval": True,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "eval_delay": 3,
    "eval_on_start": False,
    "per_device_eval_batch_size": 6,
    "save_only_model": True,
    "save_strategy": "epoch",
    "save_steps": 1,
    "save_total_limit": 1,
    "push_to_hub": True,
    "hub_token": "hf_not_a_real_token",
    "hub_private_repo": True,
    "hub_model_id": "me/lesson",
    "hub_revision": "trial",
    "hub_always_push": True,
    "dataloader_num_workers": 1,
    "dataloader_pin_memory": False,
    "dataloader_persistent_workers": True,
    "dataloader_prefetch_factor": 3,
    "full_determinism": True,
    "tf32": False,
    "prediction_loss_only": True,
    "eval_do_concat_batches": False,
    "eval_use_gather_object": True,
    "eval_accumulation_steps": 1,
    "include_for_metrics": ["inputs"],
    "batch_eval_metrics": True,
    "restore_callback_states_from_checkpoint": True,
    "length_column_name": "n",
    "local_rank": 0,
    "logging_nan_inf_filter": True,
    "ddp_find_unused_parameters": True,
    "ddp_bucket_cap_mb": 1,
    "ddp_broadcast_buffers": False,
    "ddp_static_graph": True,
}
# Values that change the weights, as they do under the stock Trainer.
AS_THE_TRAINER = {
    "num_train_epochs": 3,
    "max_steps": 4,
    "learning_rate": 0.02,
    "lr_scheduler_type": "cosine_with_min_lr",
    "lr_scheduler_kwargs": {"min_lr_rate": 0.3},
    "warmup_steps": 1,
    "optim": "adamw_torch",
    "optim_args": None,
    "weight_decay": 0.3,
    "adam_beta1": 0.5,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-2,
    "max_grad_norm": 0.5,
    "seed": 1,
    "data_seed": 2,
    "dataloader_drop_last": True,
    "average_tokens_across_devices": False,
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": False},
}
TESTED_ELSEWHERE = {
    "test_objectives.py": ("label_smoothing_factor", "train_sampling_strategy"),
    "test_resume.py": ("bf16", "resume_from_checkpoint"),
    "test_best.py": ("load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
    "tests/experts/test_finetune.py": ("torch_compile",),
    "below": ("fp16", "use_liger_kernel", "liger_kernel_config"),
}


def test_every_field_is_sorted_and_those_that_work_are_tried():
    recipe_keys = ["output_dir", "deepspeed"]
    kinds = [AFFECTS_WEIGHTS, MAY_CHANGE, UNUSED, FIXED, recipe_keys]
    assert sorted(name for kind in kinds for name in kind) == sorted(TRAINING_FIELDS)
    tried = {*HARMLESS, *AS_THE_TRAINER, *(name for names in TESTED_ELSEWHERE.values() for name in names)}
    assert tried == AFFECTS_WEIGHTS | MAY_CHANGE | UNUSED


def test_any_other_value_of_a_fixed_field_and_any_new_field_is_refused():
    for name, (allowed, _) in FIXED.items():
        assert honoured({name: allowed}) == {}
        with pytest.raises(RecipeError, match=f"{name}=.* cannot be used"):
            honoured({name: False if allowed is True else "other"})
    with pytest.raises(RecipeError, match="has not been tested"):
        honoured({"a_field_of_a_newer_release": 1})


def with_training(lesson, tmp_path, training):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"extends": str(lesson.recipe), "training": training}))
    return tmp_path / "recipe.yaml"


def stand_in_for_the_hub(report):
    def upload_folder(folder_path, **options):
        files = sorted(path.name for path in Path(folder_path).iterdir())
        report.write_text(json.dumps(options | {"files": files}))

    hub = mock.Mock(upload_folder=upload_folder)
    hub.create_repo.return_value.repo_id = "me/lesson"
    transformers.trainer.hf_api = lambda: hub
    transformers.Trainer.create_model_card = lambda *args, **kwargs: None  # it asks the Hub about the base


@pytest.mark.slow
def test_the_fields_that_should_not_change_the_weights_do_not(lesson, output, tmp_path):
    recipe, hub = with_training(lesson, tmp_path, HARMLESS), partial(stand_in_for_the_hub, tmp_path / "hub")
    succeed(2, recipe, "--output", output, "--eval-data", lesson.data, hooks=[hub])
    lesson.check(output)
    assert checkpoints(output) == [6] and len(logged(output, "eval_loss")) == 2
    upload = json.loads((tmp_path / "hub").read_text())
    assert (upload["repo_id"], upload["revision"]) == ("me/lesson", "trial") and "model.safetensors" in upload["files"]
    token = HARMLESS["hub_token"]
    assert upload["token"] == token and not any(token.encode() in path.read_bytes() for path in output.rglob("*.*"))


def under_the_stock_trainer(lesson, folder, training):
    from sp_train.data import load_processor, prepare_data

    data = prepare_data(str(lesson.data), load_processor(lesson.model))
    fixed = {"use_cpu": True, "remove_unused_columns": False, "save_strategy": "no", "per_device_train_batch_size": 4}
    model = AutoModelForCausalLM.from_pretrained(lesson.model)
    args = transformers.TrainingArguments(folder, disable_tqdm=True, **fixed, **training)
    transformers.Trainer(model, args, data.collator, data.dataset).train()
    return parameters(model)


OPTIMIZERS = ["adafactor", *(name for name in ON_ZERO_PARTITIONS if "8bit" not in name and "torch" not in name)]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"optim": in_turn(OPTIMIZERS)}], ids=str)
def test_the_fields_that_shape_the_weights_do_so_as_under_the_stock_trainer(lesson, output, tmp_path, changes):
    training = AS_THE_TRAINER | changes | ({"max_steps": 2, "warmup_steps": 0} if changes else {})
    (tmp_path / "ds.json").write_text(
        json.dumps({"zero_optimization": {"stage": 0 if "adafactor" in str(changes) else 2}})
    )
    succeed(2, with_training(lesson, tmp_path, training), "--output", output, "--deepspeed", tmp_path / "ds.json")
    expected = under_the_stock_trainer(lesson, tmp_path / "stock", training)
    assert_same_updates(weights(output), expected, weights(Path(lesson.model)))


def pretend_that_the_cpu_has_fp16():
    type(get_accelerator()).is_fp16_supported = lambda self: True


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["--optim", in_turn([name for name in ON_ZERO_PARTITIONS if "8bit" in name])],
        ["--fp16"],
        ["--use-liger-kernel", "--liger-kernel-config", "{rms_norm: false, rope: false, swiglu: false}"],
    ],
    ids=["8-bit optimizer", "fp16", "liger"],
)
def test_other_arithmetic_tracks_the_plain_loop(lesson, output, tmp_path, words):
    (tmp_path / "ds.json").write_text(json.dumps({"fp16": {"enabled": "auto", "initial_scale_power": 8}}))
    command = [lesson.recipe, "--output", output, "--deepspeed", tmp_path / "ds.json", *words]
    succeed(2, *command, hooks=[pretend_that_the_cpu_has_fp16])
    assert logged(output) == pytest.approx(lesson.plain["losses"], rel=1e-2)
