"""A checkpoint goes on under another layout, with the weights and the optimizer state of an unbroken run."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.finetune.jobs import finetune, report_engine, stop_after, succeed
from tests.finetune.lesson import assert_same, checkpoints, contents, weights, zero_a_page


def test_a_damaged_checkpoint_is_named_kept_and_passed_over(lesson, output):
    command = [lesson.recipe, "--output", output, "--save-steps", 1, "--save-total-limit", 3]
    stop_after(3, 2, *command, midway=True)
    zeroed, truncated = (next(output.glob(f"checkpoint-{step}/*/*rank_1*_optim_states.pt")) for step in (3, 2))
    zero_a_page(zeroed)
    os.truncate(truncated, 1000)
    damaged = contents(output / "checkpoint-3")

    log = succeed(2, *command)
    assert f"{zeroed} is missing or damaged" in log and f"{truncated} is missing or damaged" in log
    assert f"Going on from {output / 'checkpoint-1'}" in log
    lesson.check(output)
    assert contents(output / "damaged-checkpoint-3") == damaged and (output / "damaged-checkpoint-2").is_dir()


@pytest.mark.slow
def test_changed_files_of_the_same_size_are_refused(lesson, output, tmp_path):
    (tmp_path / "data").mkdir()
    chats, base = Path(shutil.copy(lesson.data, tmp_path / "data")), shutil.copytree(lesson.model, tmp_path / "model")
    command = [lesson.recipe, "--data", tmp_path / "data", "--model", base, "--lora", "--output"]
    stop_after(1, 1, *command, output)
    before = contents(output)
    chats.write_text("".join(reversed(lesson.data.read_text().splitlines(keepends=True))))
    zero_a_page(base / "model.safetensors")
    (base / "chat_template.jinja").write_text((base / "chat_template.jinja").read_text().replace("}}", "}} ", 1))
    ended = finetune(1, *command, output)
    assert ended.codes == [1] and "the contents of the data have changed" in ended.log, ended.log
    assert f"of the model {base} have changed" in ended.log and "the chat template has changed" in ended.log
    assert contents(output) == before
    ended = finetune(1, *command, tmp_path / "other", "--resume-from-checkpoint", output / "checkpoint-1")
    assert ended.codes == [1] and f"of the model {base} have changed" in ended.log, ended.log
    succeed(1, *command, output, "--resume")


@pytest.mark.slow
@pytest.mark.parametrize(
    "zero",  # stages 2 and 3 on the device are stopped midway in the next test
    [{"stage": 0}, {"stage": 1}, {"stage": 2, "offload_optimizer": {"device": "cpu"}}],
    ids=["zero0", "zero1", "offload"],
)
def test_half_summed_gradients_leave_no_trace(lesson, output, tmp_path, zero):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}))
    command = [lesson.recipe, "--output", output, "--deepspeed", tmp_path / "ds.json"]
    stop_after(3, 2, *command, midway=True)  # in the first step of the second epoch
    succeed(2, *command)
    lesson.check(output)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_another_group_size_then_another_world_size(lesson, output, tmp_path, stage):
    command = [lesson.recipe, "--output", output, "--deepspeed", stage]
    stop_after(1, 2, *command, "--size", 2, midway=True)
    log = stop_after(2, 2, *command, "--size", 1)
    assert "gradient_accumulation_steps becomes 1" in log and "Converting" not in log
    assert "Converting" in stop_after(4, 3, *command, "--size", 3, "--per-device-train-batch-size", 4)
    succeed(2, *command, "--size", 1, hooks=[partial(report_engine, tmp_path / "report")])
    lesson.check(output, tmp_path / "report")


@pytest.mark.slow
def test_bf16_goes_on_from_its_master_weights(lesson, output, tmp_path):
    command = [lesson.recipe, "--bf16", "--max-steps", 2, "--output"]
    succeed(2, *command, tmp_path / "unbroken")
    stop_after(1, 2, *command, output)
    succeed(2, *command, output)
    assert {tensor.dtype for tensor in weights(output).values()} == {torch.bfloat16}
    assert_same(weights(output), weights(tmp_path / "unbroken"), tolerance=0)


@pytest.mark.slow
def test_what_cannot_go_on_exactly_is_refused(lesson, output):
    command = [lesson.recipe, "--output", output, "--optim", "sgd"]
    stop_after(1, 1, *command)
    before = contents(output)
    for world, words, message in [
        (1, ["--per-device-train-batch-size", 3], "4 samples a step"),
        (1, ["--deepspeed", "zero3"], "written under ZeRO-2"),
        (2, [], "Adam only"),
    ]:
        ended = finetune(world, *command, *words)
        assert ended.codes == [1] * world and message in ended.log, ended.log
    assert contents(output) == before

    (output / "checkpoint-1/scheduler.pt").unlink()
    ended = finetune(1, *command)
    assert ended.codes == [1] and "scheduler.pt is missing or damaged.\nNo checkpoint is sound" in ended.log


@pytest.mark.slow
def test_a_stream_goes_on_past_its_end_with_adapters_on_another_world_size(lesson, output, tmp_path):
    command = [lesson.recipe, "--streaming", "--max-steps", 5, "--lora", "--deepspeed", "zero3", "--size", 1]
    stop_after(3, 1, *command, "--output", tmp_path / "first")  # 12 samples of 11
    command += ["--resume-from-checkpoint", tmp_path / "first" / "checkpoint-3", "--output"]
    succeed(2, *command, output)
    assert checkpoints(output) == [4, 5]
    succeed(1, *command[:-3], "--output", tmp_path / "unbroken")
    assert_same(weights(output), weights(tmp_path / "unbroken"))
