"""What earlier releases offered and wrote. The stored runs are the lesson on two ranks, stopped after step 2.

`released/` is of commit 65e79ca. `released_902f3fa/` has two runs of a tiny Qwen3-MoE: one with divided experts, and
one with LoRA and config overrides. Files that resuming does not read were taken out, also from checksums.json, and
paths start with FOLDER.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path

import pytest
import yaml
from transformers import AutoConfig

from sp_train.cli import main
from sp_train.cli.finetune import add_arguments
from sp_train.cli.recipe import recipe_from
from sp_train.finetune.recipe import read_recipe
from tests.finetune.jobs import finetune, report_engine, succeed
from tests.finetune.lesson import Lesson, assert_same, weights, zero_a_page

RECIPE = {
    "model": "m",
    "output": "o",
    "size": 2,
    "attention": "sp_ring",
    "deepspeed": "zero3",
    "sp_train": {"timeout": 5.0},
    "lora": {"r": 4},
    "freeze_vision": True,
    "trust_remote_code": True,
    "training": {"max_steps": 3, "learning_rate": 0.5},
    "data": {
        "train": ["a", "b"],
        "eval": ["c"],
        "media_root": "r",
        "max_length": 9,
        "too_long": "cut",
        "pack": 8,
        "fps": 2.0,
        "max_frames": 7,
        "max_pixels": 6,
        "image_kwargs": {"i": 1},
        "video_kwargs": {"v": 2},
        "allow_remote": True,
        "skip_bad_rows": True,
        "streaming": True,
        "split": "s",
        "subset": "t",
    },
}
FLAGS = """--model m --output o --size 2 --attention sp_ring --deepspeed zero3 --timeout 5 --lora --lora-rank 4
    --freeze-vision --trust-remote-code --max-steps 3 --learning_rate 0.5 --data a b --eval-data c --media-root r
    --max-length 9 --too-long cut --pack 8 --fps 2 --max-frames 7 --max-pixels 6 --image-kwargs {"i":1}
    --video-kwargs {"v":2} --allow-remote --skip-bad-rows --streaming --split s --subset t"""
SWITCHES = ("lora", "freeze-vision", "trust-remote-code", "allow-remote", "skip-bad-rows", "streaming")


def parse(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_arguments(parser)
    return parser.parse_args(words)


def test_its_flags_and_recipe_keys_mean_what_they_meant(tmp_path):
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(RECIPE))
    (tmp_path / "recipe.yaml").write_text("extends: base.yaml")
    path = str(tmp_path / "recipe.yaml")
    recipe = read_recipe(path, {})
    assert recipe == recipe_from(None, parse(FLAGS.split()))

    options = dict(RECIPE["data"])
    assert [recipe.train_data, recipe.eval_data] == [options.pop("train"), options.pop("eval")]
    assert vars(recipe.data_options).items() >= options.items()
    lora = {"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM"}
    expected = {key: value for key, value in RECIPE.items() if key != "data"} | {"output": Path("o"), "lora": lora}
    assert vars(recipe).items() >= expected.items()

    off = recipe_from(path, parse([*(f"--no-{name}" for name in SWITCHES), "--output-dir", "p"]))
    assert not any((vars(off) | vars(off.data_options))[name.replace("-", "_")] for name in SWITCHES)
    assert off.output == Path("p")
    assert [parse([f"--{name}"]).permission for name in ("resume", "overwrite")] == ["resume", "overwrite"]


def restored(name, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name(name), tmp_path / name)
    for record in folder.glob("*/run.json"):
        record.write_text(record.read_text().replace("FOLDER", str(folder)))
    return Lesson(folder), folder


@pytest.fixture
def released(tmp_path, ranks):
    lesson, folder = restored("released", tmp_path)
    return lesson, folder / "run"


def test_shards_of_902f3fa_go_on_to_the_weights_of_an_unbroken_run(ranks, tmp_path):
    lesson, folder = restored("released_902f3fa", tmp_path)
    log = succeed(2, lesson.recipe, "--output", folder / "divided", "--ep-size", 2)
    assert "checkpoint-2" in log and "step 2/6" not in log
    lesson.check(folder / "divided")


@pytest.mark.slow
def test_an_adapter_of_902f3fa_merges_and_goes_on_with_its_own_targets(ranks, tmp_path):
    lesson, folder = restored("released_902f3fa", tmp_path)
    output, merged = folder / "adapter", tmp_path / "merged"
    assert main(["merge", str(output / "checkpoint-2"), "--base", lesson.model, "--output", str(merged)]) == 0
    assert AutoConfig.from_pretrained(merged).rope_parameters["rope_theta"] == 100

    command = [lesson.recipe, "--config-overrides", "{rope_theta: 100}", "--output"]
    assert "step 2/6" not in succeed(2, *command, output, "--lora-rank", 2)
    # That release left the experts out.
    lesson.recipe.write_text(lesson.recipe.read_text() + "lora: {r: 2, target_parameters: []}")
    succeed(1, *command, tmp_path / "unbroken")
    assert_same(weights(output), weights(tmp_path / "unbroken"))


def test_its_checkpoint_goes_on_to_the_weights_of_an_unbroken_run(released, tmp_path):
    lesson, output = released
    log = succeed(2, lesson.recipe, "--output", output, hooks=[partial(report_engine, tmp_path / "report")])
    assert "checkpoint-2" in log and "step 2/6" not in log
    lesson.check(output, tmp_path / "report")
    assert weights(output).keys() == weights(Path(lesson.model)).keys()  # the tied output layer is saved once


@pytest.mark.slow
def test_damage_is_found_without_checksums(released):
    lesson, output = released
    zero_a_page(damaged := next(output.glob("checkpoint-2/*/*rank_0*_optim_states.pt")))
    ended = finetune(1, lesson.recipe, "--output", output)
    assert ended.codes == [1] and f"{damaged} is missing or damaged" in ended.log, ended.log


@pytest.mark.slow
def test_it_is_refused_if_the_same_rows_now_give_other_samples(released):
    """Another template stands in for another way to read rows: that release kept no fingerprint of it."""
    lesson, output = released
    template = Path(lesson.model, "chat_template.jinja")
    template.write_text("Hello" + template.read_text())
    ended = finetune(2, lesson.recipe, "--output", output)
    assert ended.codes == [1, 1] and "some would be repeated or lost" in ended.log, ended.log
    assert "step 3/6" in succeed(2, lesson.recipe, "--output", output, "--resume")
