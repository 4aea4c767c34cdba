"""Jobs that are killed, stopped or out of disk end by themselves, and then reach the weights of an unbroken run."""

import json
import math
import signal
from functools import partial

import pytest

from tests.finetune.jobs import (
    break_loader,
    die_at,
    die_writing,
    fill_disk_after,
    finetune,
    report_engine,
    signal_during,
    spoil_steps,
    stop_after,
    succeed,
)
from tests.finetune.lesson import STEPS, assert_same, checkpoints, contents, logged, weights

pytestmark = pytest.mark.slow


def test_one_run_survives_a_kill_at_each_kind_of_moment(lesson, output, tmp_path):
    command = [lesson.recipe, "--output", output, "--save-steps", 1, "--save-total-limit", 1, "--deepspeed", "zero3"]
    moments = [  # how it dies, and the checkpoints that this leaves
        (partial(signal_during, 2, 1, signal.SIGKILL), [1]),
        (partial(die_writing, "checkpoint-3/*/*_optim_states.pt", rank=1), [2]),
        (partial(die_at, "os.rename", ".staging/checkpoint-4"), [3]),  # written but not named; 3 ends an epoch
        (partial(die_at, "shutil.rmtree", "deleted-checkpoint-4"), [5]),
        (partial(die_at, "os.rename", ".staging/model/config.json"), [6]),  # the final model is half moved in
    ]
    for hook, left in moments:
        ended = finetune(2, *command, hooks=[hook])
        assert -signal.SIGKILL in ended.codes and 0 not in ended.codes, ended.log
        assert checkpoints(output) == left
        assert not (output / "config.json").exists()
    succeed(2, *command, hooks=[partial(report_engine, tmp_path / "report")])
    lesson.check(output, tmp_path / "report")
    assert not (output / ".staging").exists()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_full_disk_leaves_the_previous_checkpoint_intact(lesson, output, rank):
    command = [lesson.recipe, "--output", output, "--save-total-limit", 1]
    stop_after(2, 2, *command)
    before = contents(output)
    ended = finetune(2, *command, hooks=[partial(fill_disk_after, 2, rank)])
    assert ended.codes == [1, 1]
    assert "Could not save checkpoint-4" in ended.log and "checkpoint-2 is intact" in ended.log
    assert contents(output) == before


def test_signals_save_and_stop_and_dropout_goes_on_unchanged(lesson, output, tmp_path):
    lora = tmp_path / "lora.yaml"
    lora.write_text(f"extends: {lesson.recipe}\nlora: {{r: 4, lora_dropout: 0.3}}")
    command = [lora, "--save-strategy", "no", "--dataloader-num-workers", 1, "--eval-data", lesson.data]
    command += ["--per-device-eval-batch-size", 6, "--output"]
    midway = partial(signal_during, event="on_substep_end")
    succeed(2, *command, tmp_path / "unbroken")

    ended = finetune(2, *command, output, hooks=[partial(midway, 2, 1, signal.SIGUSR1)])
    assert (ended.codes, checkpoints(output)) == ([128 + signal.SIGUSR1] * 2, [1]), ended.log
    assert "Stopped by SIGUSR1" in ended.log
    # As a scheduler sends it: also to the worker, which has batches of this step's successor still to make.
    ended = finetune(2, *command, output, hooks=[partial(midway, 5, 0, signal.SIGTERM, workers_too=True)])
    assert (ended.codes, checkpoints(output)) == ([128 + signal.SIGTERM] * 2, [1, 4]), ended.log

    succeed(2, *command, output)
    assert_same(weights(output), weights(tmp_path / "unbroken"), tolerance=0)


def test_a_stop_adds_the_optimizer_to_a_checkpoint_that_the_clock_saved_without(lesson, output):
    command = [lesson.recipe, "--output", output, "--save-steps", 100, "--save-minutes", 1e-9, "--save-only-model"]
    stop_after(2, 1, *command, midway=True)
    assert checkpoints(output) == [1, 2]
    assert [(output / f"checkpoint-{step}/latest").exists() for step in (1, 2)] == [False, True]


def test_a_stop_in_the_first_step_leaves_a_folder_that_starts_anew(lesson, output):
    command = [lesson.recipe, "--output", output]
    ended = finetune(1, *command, hooks=[partial(signal_during, 1, 0, signal.SIGTERM, event="on_substep_end")])
    assert (ended.codes, checkpoints(output)) == ([143], []) and "No step had finished" in ended.log
    succeed(1, *command)
    lesson.check(output)


def test_a_skipped_step_is_logged_and_the_next_loss_is_a_number(lesson, output):
    log = succeed(2, lesson.recipe, "--output", output, "--size", 1, hooks=[partial(spoil_steps, [2])])
    assert log.count("Step 2 is skipped") == 1
    assert [math.isfinite(loss) for loss in logged(output)] == [True, False, True, True]
    assert logged(output, "skipped_steps") == [0, 1, 1, 1] and math.isfinite(*logged(output, "train_loss"))


@pytest.mark.parametrize(
    ("stage", "steps", "message", "saved"),
    [
        (3, range(2, 7), "Steps 2 to 6 were all skipped", [2, 4]),
        (2, [1, 2, 4, 5], "4 of 6 steps were skipped", [4, 6]),
        (0, [4], "applied it all the same", [2]),  # with no ZeRO, fp32 gradients are not looked at
    ],
)
def test_a_run_that_diverges_ends_with_an_error(lesson, output, tmp_path, stage, steps, message, saved):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    command = [lesson.recipe, "--output", output, "--deepspeed", tmp_path / "ds.json"]
    ended = finetune(1, *command, hooks=[partial(spoil_steps, steps)])
    assert ended.codes == [1] and message in ended.log and "Traceback" not in ended.log, ended.log
    assert checkpoints(output) == saved and not (output / "config.json").exists()


def test_a_rank_that_raises_in_its_loader_ends_all_groups(lesson, output):
    command = [lesson.recipe, "--output", output, "--size", 2, "--dataloader-num-workers", 1]
    ended = finetune(4, *command, hooks=[partial(break_loader, rank=2, after=2)])
    assert 0 not in ended.codes and "the image store went away" in ended.log


def test_a_killed_rank_leaves_no_worker_behind(lesson, output):
    command = [lesson.recipe, "--output", output, "--dataloader-num-workers", 2]
    ended = finetune(2, *command, hooks=[partial(signal_during, 2, 0, signal.SIGKILL)])  # which waits for them all
    assert ended.codes == [-signal.SIGKILL, 1], ended.log


def test_a_finished_run_is_replaced_or_continued_only_when_asked(lesson, output):
    command = [lesson.recipe, "--output", output]
    succeed(1, *command)
    (output / "notes.txt").write_text("mine")
    before = contents(output)
    ended = finetune(2, *command)
    assert ended.codes == [1, 1] and "holds a finished run" in ended.log
    ended = finetune(1, *command, "--overwrite", "--data", output / "missing.jsonl")
    assert ended.codes == [1] and contents(output) == before

    assert f"step {STEPS + 1}/" in succeed(1, *command, "--resume", "--max-steps", STEPS + 1)
    assert checkpoints(output) == [STEPS, STEPS + 1]
    succeed(1, *command, "--overwrite", "--lora", "--max-steps", 1)
    assert checkpoints(output) == [1] and (output / "notes.txt").read_text() == "mine"
    assert [path.name for path in output.glob("*.safetensors")] == ["adapter_model.safetensors"]
