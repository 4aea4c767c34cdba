"""Measures during a run, the best checkpoint, and early stopping."""

import logging
from dataclasses import replace
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sp_train.errors import suggest
from sp_train.evaluation import EvaluationOptions, metric_names, read_options
from sp_train.finetune.objectives import DirectPreference, Supervised
from sp_train.finetune.recipe import Recipe, RecipeError

logger = logging.getLogger(__name__)


def further_measures(recipe: Recipe) -> EvaluationOptions | None:
    """What the recipe's `evaluation` asks for, beside the loss that every run reports."""
    if not (recipe.evaluation and recipe.eval_data):
        return None
    options = read_options(recipe.evaluation)
    measures = [name for name in options.measures if name != "loss"]
    return replace(options, measures=measures) if measures else None


def check_metric(recipe: Recipe, training: dict[str, Any], measures: EvaluationOptions | None) -> None:
    known = [*(DirectPreference if recipe.dpo else Supervised).METRICS, *(metric_names(measures) if measures else ())]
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
        if not args.metric_for_best_model:
            return
        key, sign = "eval_" + args.metric_for_best_model.removeprefix("eval_"), 1 if args.greater_is_better else -1
        if key not in state.log_history[-1]:
            raise RecipeError(f"metric_for_best_model={args.metric_for_best_model!r} applies to no held-out row.")
        if state.global_step == 0:  # the Trainer does not count the model that it started from
            return
        scores = [sign * entry[key] for entry in state.log_history if key in entry and entry["step"]]
        since_best = len(scores) - 1 - scores.index(max(scores))
        if since_best == 0 and args.load_best_model_at_end:  # the Trainer would lose one that falls between two saves
            control.should_save = True
        if self.patience and since_best >= self.patience:
            logger.info("Stopping early: %s has not improved in %d evaluation(s).", key, since_best)
            control.should_training_stop = True
