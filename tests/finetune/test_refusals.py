"""What is wrong with a command is said on every rank. The model has no weights, so it is said before they load."""

import contextlib
import io
import json
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import transformers

from sp_train.cli import main
from sp_train.models.families import tested as families
from tests.finetune.lesson import write_chats
from tests.support.processors import save_tiny_model

CASES = {
    "size": (["--size", "3"], {}, "", "size=3 does not divide the 2 ranks of this job. Set size with --size to 1 or 2"),
    "flag": (["--learning-rat", "1"], {}, "", "Did you mean '--learning-rate'?"),
    "key": ([], {}, "freeze_vison: true", "Did you mean 'freeze_vision'?"),
    "training key": ([], {}, "training: {warmup_step: 1}", "Did you mean 'warmup_steps'?"),
    "data key": ([], {}, "data: {max_lenght: 1}", "Did you mean 'max_length'?"),
    "lora key": ([], {}, "lora: {alpha: 1}", "Did you mean 'lora_alpha'?"),
    "misplaced key": ([], {}, "max_steps: 1", 'belongs under "training:"'),
    "repeated key": ([], {}, "size: 1\nsize: 2", "a second time on line 2"),
    "not yaml": ([], {}, "size: [", "Cannot read the recipe"),
    "loop": ([], {}, "extends: recipe.yaml", "extends itself"),
    "type": (["--max-steps", "many"], {}, "", "max_steps='many' is not valid"),
    "choice": (["--lr-scheduler-type", "wavy"], {}, "", "cosine"),
    "no steps": (["--max-steps", "0"], {}, "", "no steps"),
    "setting": ([], {"sp_train": {"sise": 2}}, "", "Did you mean 'size'?"),
    "setting in recipe": ([], {}, "sp_train: {kernal: auto}", "Did you mean 'kernel'?"),
    "zero setting": ([], {"zero_optimization": {"stag": 2}}, "", "stag"),
    "config name": (["--deepspeed", "zero-3"], {}, "", "Did you mean 'zero3'?"),
    "deepspeed's own": ([], {"sequence_parallel_size": 2}, "", "sequence_parallel_size"),
    "accelerate's own": ([], {}, "training: {parallelism_config: {sp_size: 2}}", "parallelism_config"),
    "batch": (["--size", "1"], {"train_batch_size": 3}, "", "Set it to a multiple of 2"),
    "two homes": (["--max-grad-norm", "2"], {"gradient_clipping": 1.0}, "", 'disagrees with "gradient_clipping"'),
    "fixed field": (["--auto-find-batch-size"], {}, "", "auto_find_batch_size=True cannot be used"),
    "no training": (["--do-train", "false"], {}, "", "do_train=False cannot be used"),
    "matrices": (["--optim", "adafactor"], {}, "", "ZeRO's flat partitions"),
    "two optimizers": (["--optim", "sgd"], {"optimizer": {"type": "AdamW"}}, "", "choose with --optim alone"),
    "clipped Muon": (["--optim", "muon", "--max-grad-norm", "1"], {}, "", "Leave out max_grad_norm"),
    "schedule": (["--lr-scheduler-type", "cosine_with_min_lr"], {}, "", "min_lr"),
    "logger": (["--report-to", "tensorbored"], {}, "", "tensorbored"),
    "metric": (["--eval-data", "any", "--metric-for-best-model", "f1"], {}, "", "'f1' is not measured"),
    "no projector": (["--learning-rates", "{projector: 1}"], {}, "", "Found no projector"),
    "all frozen": (["--freeze", "language_model"], {}, "", "nothing to train"),
    "stream": (["--streaming"], {}, "", "Pass --max-steps"),
    "evaluation": (["--eval-strategy", "steps"], {}, "", "Pass --eval-data"),
    "no tower": (["--freeze-vision"], {}, "", "no vision tower"),
    "budget": (["--micro-batch-tokens", "0"], {}, "", "micro_batch_tokens='0' is not valid"),
    "budget of a stream": (["--streaming", "--max-steps", "1", "--micro-batch-tokens", "9"], {}, "", "Use --pack"),
    "override": (["--config-overrides", "{max_position_embedding: 9}"], {}, "", "mean 'max_position_embeddings'?"),
    "override's shape": ([], {}, "config_overrides: {intermediate_size: 8}", "gate_proj.weight of (8, 64)"),
    "dpo key": ([], {}, "dpo: {bta: 1}", "Did you mean 'beta'?"),
    "qlora key": ([], {}, "qlora: {bnb_4bit_type: fp4}", "Did you mean 'bnb_4bit_quant_type'?"),
    "lora target": ([], {}, "lora: {target_modules: [query]}", "LoRA does not fit"),
    "data": (["--data", "missing.jsonl"], {}, "", "missing.jsonl"),
    "output": (["--output", "recipe.yaml/inside"], {}, "", "Cannot write to"),
}


def complaint(folder, words):
    with contextlib.chdir(folder), contextlib.redirect_stderr(io.StringIO()) as printed:
        try:
            code = main(["finetune", *words])
        except SystemExit as exit:
            code = exit.code
    return code, printed.getvalue()


@pytest.mark.parametrize(("words", "config", "recipe", "message"), CASES.values(), ids=CASES)
def test_it_is_refused_before_weights_load(fresh_ranks, lesson, tmp_path, words, config, recipe, message):
    shutil.copytree(lesson.model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "recipe.yaml").write_text(recipe)
    (tmp_path / "ds.json").write_text(json.dumps(config))
    common = [
        "recipe.yaml",
        "--model",
        "model",
        "--data",
        str(lesson.data),
        "--output",
        "out",
        "--deepspeed",
        "ds.json",
    ]
    for code, printed in fresh_ranks(2, complaint, tmp_path, common + words):
        assert code != 0 and message in printed
    assert not list(tmp_path.glob("out/*"))


OBSTACLES = {
    "could not be saved after training: not JSON": partial(
        mock.patch.object, transformers.PreTrainedTokenizerBase, "save_pretrained", side_effect=TypeError("not JSON")
    ),
    # The weights take 0.3 MB, and a checkpoint four times that.
    "Make room": partial(mock.patch, "shutil.disk_usage", return_value=SimpleNamespace(total=2**30, free=2**20)),
}


def complaint_about(message, folder, words):
    with OBSTACLES[message]():
        return complaint(folder, words)


@pytest.mark.parametrize("message", OBSTACLES)
def test_what_would_stop_a_save_is_refused(fresh_ranks, lesson, tmp_path, message):
    shutil.copytree(lesson.model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    words = ["--model", "model", "--data", str(lesson.data), "--output", "out"]
    for code, printed in fresh_ranks(2, complaint_about, message, tmp_path, words):
        assert code == 1 and message in printed
    assert not list(tmp_path.glob("out/*"))


def complaint_under(adapter, folder, words):
    """As if the check had found less of Qwen3-VL to be exact."""
    with mock.patch.dict(families.FAMILIES, qwen3_vl=replace(families.FAMILIES["qwen3_vl"], **adapter)):
        return complaint(folder, words)


@pytest.mark.parametrize(
    ("adapter", "words", "message"),
    [
        ({"refused_inputs": ("pixel_values",)}, [], "The data has 2 image(s)"),
        ({"packing": False}, ["--pack", "999"], "Leave out --pack"),
    ],
)
def test_what_the_model_would_refuse_in_a_step_is_refused_too(fresh_ranks, tmp_path, adapter, words, message):
    save_tiny_model("qwen3_vl", tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    write_chats(tmp_path / "chats.jsonl", rows=1, media="image")
    words = ["--model", "model", "--data", "chats.jsonl", "--output", "out", *words]
    for code, printed in fresh_ranks(2, complaint_under, adapter, tmp_path, words):
        assert code == 1 and message in printed.splitlines()[-1]


@pytest.mark.slow
def test_samples_past_a_table_of_positions_are_refused(fresh_ranks, lesson, tmp_path):
    shutil.copytree(lesson.model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 300}
    transformers.GPT2Config(**sizes).save_pretrained(tmp_path / "model")
    words = ["--model", "model", "--data", str(lesson.data), "--output", "out"]
    for code, printed in fresh_ranks(2, complaint, tmp_path, words):
        assert code == 1 and "Pass --max-length 16" in printed
