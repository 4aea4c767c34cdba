"""The best checkpoint, and early stopping."""

import pytest

from tests.finetune.jobs import stop_after, succeed
from tests.finetune.lesson import assert_same, checkpoints, logged, weights


@pytest.mark.slow
def test_it_stops_early_across_a_resume_and_ends_with_the_best_model(lesson, output):
    # The highest loss counts as the best, so the first step's is. No save is due at that step.
    command = [lesson.recipe, "--output", output, "--eval-data", lesson.data, "--eval-steps", 1, "--save-steps", 100]
    command += ["--early-stopping", 3, "--metric-for-best-model", "eval_loss", "--greater-is-better"]
    stop_after(2, 1, *command)
    assert "Stopping early" in succeed(1, *command)
    assert len(logged(output)) == 4 and checkpoints(output)[0] == 1
    assert_same(weights(output), weights(output / "checkpoint-1"), tolerance=0)
