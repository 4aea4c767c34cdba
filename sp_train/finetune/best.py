"""The best checkpoint of a run, and early stopping."""

import logging
from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sp_train.errors import suggest
from sp_train.finetune.recipe import RecipeError

logger = logging.getLogger(__name__)


def check_metric(training: dict[str, Any], known: Sequence[str]) -> None:
    name = (training.get("metric_for_best_model") or "loss").removeprefix("eval_")
    if name not in known:
        raise RecipeError(
            f"metric_for_best_model={name!r} is not measured in this run.{suggest(name, known)} Add others as "
            '"measures" under "evaluation:".'
        )


class KeepBest(TrainerCallback):
    """Saves the best model when it is found, and ends the run after `patience` evaluations with no better one.

    It reads the log, which a checkpoint keeps, so a resumed run stops where an unbroken one would.
    """

    def __init__(self, patience: int | None) -> None:
        self.patience = patience

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not args.metric_for_best_model or state.global_step == 0:
            return
        key, sign = "eval_" + args.metric_for_best_model.removeprefix("eval_"), 1 if args.greater_is_better else -1
        scores = [sign * entry[key] for entry in state.log_history if key in entry and entry["step"]]
        since_best = len(scores) - 1 - scores.index(max(scores))
        if since_best == 0 and args.load_best_model_at_end:  # the Trainer would lose one that falls between two saves
            control.should_save = True
        if self.patience and since_best >= self.patience:
            logger.info("Stopping early: %s has not improved in %d evaluation(s).", key, since_best)
            control.should_training_stop = True
