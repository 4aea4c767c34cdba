"""A checkpoint goes on under another layout, with the weights and the optimizer state of an unbroken run."""

import signal
from functools import partial

import pytest
import torch

from tests.finetune.jobs import finetune, report_engine, signal_during, succeed
from tests.finetune.lesson import assert_same, checkpoints, contents, weights


def stop_at(step, world, *command):
    ended = finetune(world, *command, hooks=[partial(signal_during, step, 0, signal.SIGTERM)])
    assert ended.codes == [128 + signal.SIGTERM] * world, ended.log
    return ended.log


@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_another_group_size_then_another_world_size(lesson, output, tmp_path, stage):
    command = [lesson.recipe, "--output", output, "--deepspeed", stage]
    stop_at(1, 2, *command, "--size", 2)
    log = stop_at(2, 2, *command, "--size", 1)
    assert "gradient_accumulation_steps becomes 1" in log and "Converting" not in log
    assert "Converting" in stop_at(4, 3, *command, "--size", 3, "--per-device-train-batch-size", 4)
    succeed(2, *command, "--size", 1, hooks=[partial(report_engine, tmp_path / "report")])
    lesson.check(output, tmp_path / "report")


def test_bf16_goes_on_from_its_master_weights(lesson, output, tmp_path):
    command = [lesson.recipe, "--bf16", "--max-steps", 2, "--output"]
    succeed(2, *command, tmp_path / "unbroken")
    stop_at(1, 2, *command, output)
    succeed(2, *command, output)
    assert {tensor.dtype for tensor in weights(output).values()} == {torch.bfloat16}
    assert_same(weights(output), weights(tmp_path / "unbroken"), tolerance=0)


def test_what_cannot_go_on_exactly_is_refused(lesson, output):
    command = [lesson.recipe, "--output", output, "--optim", "sgd"]
    stop_at(1, 1, *command)
    before = contents(output)
    for world, words, message in [
        (1, ["--per-device-train-batch-size", 3], "4 samples a step"),
        (1, ["--deepspeed", "zero3"], "written under ZeRO-2"),
        (2, [], "Adam only"),
    ]:
        ended = finetune(world, *command, *words)
        assert ended.codes == [1] * world and message in ended.log, ended.log
    assert contents(output) == before


def test_a_stream_goes_on_past_its_end_with_adapters_on_another_world_size(lesson, output, tmp_path):
    command = [lesson.recipe, "--streaming", "--max-steps", 5, "--lora", "--deepspeed", "zero3", "--size", 1]
    stop_at(3, 1, *command, "--output", tmp_path / "first")  # 12 samples of 11
    command += ["--resume-from-checkpoint", tmp_path / "first" / "checkpoint-3", "--output"]
    succeed(2, *command, output)
    assert checkpoints(output) == [4, 5]
    succeed(1, *command[:-3], "--output", tmp_path / "unbroken")
    assert_same(weights(output), weights(tmp_path / "unbroken"))
