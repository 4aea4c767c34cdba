"""How a recipe, flags, a DeepSpeed config and an earlier run combine."""

import argparse
import json
import runpy
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import transformers

from sp_train.cli.finetune import add_arguments
from sp_train.cli.recipe import recipe_from
from sp_train.comm.groups import Group
from sp_train.finetune import samples, trainer
from sp_train.finetune.engine import BUILT_IN, engine_config, take_shared_values
from sp_train.finetune.output import Output
from sp_train.finetune.recipe import RecipeError

CONFIGS = Path(__file__).parents[2] / "configs"


def test_flags_override_a_recipe_which_overrides_the_one_it_extends(tmp_path):
    (tmp_path / "ds.json").write_text("{}")
    (tmp_path / "base.yaml").write_text(
        "model: m\noutput: o\ndeepspeed: ds.json\nlora: {lora_dropout: 1e-1}\ndata: {train: a, fps: 2}\n"
        "training: {learning_rate: 1e-5, save_strategy: no, seed: 1, max_steps: 1}"
    )
    (tmp_path / "more").mkdir()
    (tmp_path / "more/recipe.yaml").write_text("extends: ../base.yaml\ndata: b\ntraining: {seed: 2, max_steps: 2}")
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    words = "--max_steps 3 --bf16 --tf32 false --run-name 007 --report-to [a,b] --lora-rank 4 --pack 9 --size 2"
    words += " --eval-data c d --eval-data e"
    recipe = recipe_from(str(tmp_path / "more/recipe.yaml"), parser.parse_args(words.split()))

    assert recipe.training == {
        "learning_rate": 1e-5,
        "save_strategy": "no",
        "seed": 2,
        "max_steps": 3,
        "bf16": True,
        "tf32": False,
        "run_name": "007",
        "report_to": ["a", "b"],
    }
    assert (recipe.train_data, recipe.data_options.fps, recipe.data_options.pack, recipe.size) == (["b"], 2, 9, 2)
    assert recipe.eval_data == ["c", "d", "e"]
    assert recipe.lora == {"r": 4, "lora_alpha": 8, "lora_dropout": 0.1, "task_type": "CAUSAL_LM"}
    assert Path(recipe.deepspeed).samefile(tmp_path / "ds.json")


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_shipped_configs_are_the_built_in_ones(name):
    shipped, ascend = (json.loads((CONFIGS / f"{prefix}{name}.json").read_text()) for prefix in ("", "ascend-"))
    assert ascend["zero_optimization"].pop("overlap_comm") is False
    assert shipped == ascend == {"sp_train": {"size": 2}, **BUILT_IN[name]}


@pytest.mark.parametrize(
    ("config", "across_ranks", "across_micro_batches"),
    [
        ({"zero_optimization": {"stage": 3}}, "fp32", "fp32"),
        ({"zero_optimization": {"stage": 1}}, "fp32", None),
        ({"communication_data_type": "bf16", "data_types": {"grad_accum_dtype": "bf16"}}, "bf16", "bf16"),
    ],
)
def test_a_users_config_sums_gradients_in_fp32_unless_it_says_otherwise(config, across_ranks, across_micro_batches):
    completed = engine_config(config)
    assert completed["communication_data_type"] == across_ranks
    assert completed.get("data_types", {}).get("grad_accum_dtype") == across_micro_batches


def test_a_method_that_the_trainer_has_dropped_is_an_error(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_checkpoint")
    with pytest.raises(ImportError, match=r"needs Trainer\._save_checkpoint"):
        runpy.run_path(trainer.__file__)


@pytest.mark.parametrize(
    ("config", "training", "expected"),
    [
        ({"train_batch_size": 12}, {}, (1, 6)),
        ({"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2}, {}, (2, 3)),
        ({"train_batch_size": 12}, {"gradient_accumulation_steps": 2}, (3, 2)),
    ],
)
def test_train_batch_size_counts_distinct_samples(config, training, expected):
    values = take_shared_values(engine_config(config), training, Group(nodes=(0, 0, 0, 0), count=2))
    assert (values.get("per_device_train_batch_size", 1), values["gradient_accumulation_steps"]) == expected


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "checkpoint-5", "run.json"])
def test_a_folder_with_other_work_is_not_touched(tmp_path, name):
    (tmp_path / name).write_text("[]")
    with pytest.raises(RecipeError, match=f"other work \\({name}"):
        Output(tmp_path).claim({}, "resume")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_an_unfinished_run_goes_on_under_its_own_settings_only(tmp_path):
    settings = {"max_steps": 9, "learning_rate": 1.0}
    with closing(Output(tmp_path)) as output:
        output.begin(settings, clear=False)
        assert output.claim({"max_steps": 5}, None) is None  # with no checkpoint there is nothing to lose
        for step in (9, 10):
            (tmp_path / f"checkpoint-{step}").mkdir()
        assert output.claim(settings, None).name == "checkpoint-10"
        with pytest.raises(RecipeError, match=r"max_steps was 9, is 5.*Pass --resume"):
            output.claim(settings | {"max_steps": 5}, None)
        assert output.claim(settings | {"max_steps": 5}, "resume").name == "checkpoint-10"
        with pytest.raises(RecipeError, match="cannot go on with another learning_rate"):
            output.claim(settings | {"learning_rate": 2.0}, "resume")


def test_a_final_model_replaces_all_files_of_an_earlier_one(tmp_path):
    output = Output(tmp_path)
    (output.staging / "model").mkdir(parents=True)
    (tmp_path / "model.safetensors").touch()  # transformers would prefer it to the index
    for name in ("config.json", "model.safetensors.index.json", "model-trained.safetensors"):
        (output.staging / "model" / name).touch()
    output.publish_model("model")
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model-trained.safetensors"]


def test_the_tokens_before_a_step_are_counted_across_epochs(monkeypatch):
    monkeypatch.setattr(samples, "current_group", lambda: Group(nodes=(0,), count=2))
    dataset = mock.MagicMock(lengths=[1, 10, 100, 1000, 10000], __len__=lambda _: 5)
    args = SimpleNamespace(per_device_train_batch_size=1, gradient_accumulation_steps=2, dataloader_drop_last=False)
    args.train_sampling_strategy = "sequential"
    assert [samples.tokens_before(step, dataset, args)[0] for step in (1, 2, 3)] == [1111, 11111, 12222]


def test_two_jobs_cannot_share_a_folder(tmp_path):
    hold = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    output = Output(tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, output.lock_file], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(RecipeError, match="Another job"):
            output.claim({}, "overwrite")
        other.kill()
    with closing(output):
        assert output.claim({}, None) is None
