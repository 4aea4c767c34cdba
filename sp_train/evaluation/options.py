"""The settings of an evaluation: a recipe's `evaluation:` keys, and the flags of the same names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import PositiveInt
from transformers import GenerationConfig

from sp_train.errors import SequenceParallelError, suggest
from sp_train.validation import refuse_unknown, validated

BUILT_IN = ("loss", "exact_match", "choice", "choice_logprob")
_NEED_NO_PREDICTION = ("loss", "choice_logprob")
# Arguments of `generate` that would not give one answer a row, or that have a setting of their own.
_NOT_GENERATION = ("num_return_sequences", "return_dict_in_generate", "max_length", "max_new_tokens")


class EvaluationError(SequenceParallelError):
    """The settings or the output folder of an evaluation cannot be used as they are."""


@dataclass(frozen=True)
class EvaluationOptions:
    """docs/evaluation.md explains each of these."""

    measures: list[str] = field(default_factory=lambda: list(BUILT_IN))
    max_new_tokens: PositiveInt = 256
    generation: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    by: list[str] = field(default_factory=list)
    batch_size: PositiveInt = 64
    batch_tokens: PositiveInt = 32768

    @property
    def functions(self) -> dict[str, Path]:
        """The user's own measures: each function's file, by the function's name."""
        own = (measure.rpartition(":") for measure in self.measures if measure not in BUILT_IN)
        return {name: Path(file).expanduser() for file, _, name in own}

    @property
    def needs_predictions(self) -> bool:
        return any(measure not in _NEED_NO_PREDICTION for measure in self.measures)


def read_options(values: Mapping[str, Any]) -> EvaluationOptions:
    """From a recipe's `evaluation:` section."""
    kinds = {option.name: option.type for option in dataclasses.fields(EvaluationOptions)}
    refuse_unknown(values, kinds, '"evaluation:"', error=EvaluationError)
    checked = {}
    for name, value in values.items():
        value = [value] if name in ("measures", "by") and isinstance(value, str) else value
        checked[name] = validated(value, kinds[name], name, strict=False, error=EvaluationError)
    options = EvaluationOptions(**checked)
    _check_measures(options)
    known = [name for name in GenerationConfig().to_dict() if name not in _NOT_GENERATION]
    refuse_unknown(options.generation, known, "the evaluation's generation settings", error=EvaluationError)
    return options


def metric_names(options: EvaluationOptions) -> list[str]:
    return [measure.rpartition(":")[2] for measure in options.measures]


def _check_measures(options: EvaluationOptions) -> None:
    if not options.measures:
        raise EvaluationError(f"No measure is given. Choose from {', '.join(BUILT_IN)}, or name FILE.py:FUNCTION.")
    for measure in options.measures:
        file, _, name = measure.rpartition(":")
        if not file and name not in BUILT_IN:
            raise EvaluationError(
                f"The measure {measure!r} is unknown.{suggest(name, BUILT_IN)} Write your own as FILE.py:FUNCTION."
            )
        if file and not Path(file).expanduser().is_file():
            raise EvaluationError(f"The measure {measure!r} is in {file}, which is no file.")
        if file and (name in BUILT_IN or metric_names(options).count(name) > 1):
            raise EvaluationError(f"Two measures are called {name!r}. Rename the function in {file}.")
