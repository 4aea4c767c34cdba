"""Scores one row, from what the model has made of it."""

import math
import re
import runpy
from collections.abc import Callable, Mapping
from typing import Any

from sp_train.data.questions import Question
from sp_train.evaluation.answers import Answer
from sp_train.evaluation.options import EvaluationError, EvaluationOptions

# "A" and "I" are also words, so a letter counts only where no ordinary word follows it.
_THEN_A_LETTER = r"(?i: is| would be)?\W*?[\s*(\[]([A-Z])(?=[^\w\s']|[ \t]*$| (?:because|since|is correct))"
# The ways in which a reply names a letter, the surest first.
_LETTER_PATTERNS = [
    re.compile(r"\A\W*([A-Za-z])\W*\Z"),  # b
    re.compile(r"(?:\\boxed\{(?:\\text\{)?|<answer>)\W*([A-Z])\b"),
    re.compile(rf"(?i:answer|(?:correct|best|right) (?:option|choice)){_THEN_A_LETTER}", re.MULTILINE),
    re.compile(r"\A\W*([A-Z])(?:[.):\]*]|[ \t]*\n)"),  # B. cod
    re.compile(rf"(?i:option|choice){_THEN_A_LETTER}", re.MULTILINE),
    re.compile(r"\(([A-Z])\)"),
]


class Measures:
    """Making it runs the files of the user's own functions."""

    def __init__(self, options: EvaluationOptions) -> None:
        self._wanted, self._functions = options.measures, dict[str, Callable[..., Any]]()
        for name, file in options.functions.items():
            function = runpy.run_path(str(file)).get(name)
            if not callable(function):
                raise EvaluationError(f"{file} has no function {name}(prediction, reference, row).")
            self._functions[name] = function

    def __call__(self, question: Question, answer: Answer) -> dict[str, float]:
        """The scores of those measures that apply to this row."""
        scores: dict[str, float] = {}
        reference = question.reference
        if answer.loss is not None:
            scores["loss"] = answer.loss
        if logprobs := answer.option_logprobs:
            best = max(logprobs, key=logprobs.__getitem__)
            scores["choice_logprob"] = math.nan if any(map(math.isnan, logprobs.values())) else float(best == reference)
        if answer.prediction is None or reference is None:
            return scores

        prediction = without_reasoning(("<think>" if answer.began_reasoning else "") + answer.prediction)
        if "exact_match" in self._wanted:
            written = question.option_as_answer(reference) if reference in question.choices else reference
            scores["exact_match"] = float(_normalized(prediction) == _normalized(written))
        if "choice" in self._wanted and reference in question.choices:
            scores["choice"] = float(chosen_letter(prediction, question.choices) == reference)
        for name, function in self._functions.items():
            try:
                value = function(prediction, reference, question.fields)
                if value is not None and not math.isfinite(value := float(value)):
                    raise ValueError(f"it returned {value}")
            except Exception as error:
                raise EvaluationError(
                    f"{question.row}: the measure {name} failed with {type(error).__name__}: {error}. It is called as "
                    f"{name}(prediction, reference, row), and returns a number, or None to leave the row out."
                ) from error
            if value is not None:
                scores[name] = value
        return scores


def without_reasoning(reply: str) -> str:
    """A template may open the <think> block in the prompt. A reply that never closes the block has no answer."""
    return reply.rpartition("</think>")[2].partition("<think>")[0].strip()


def chosen_letter(reply: str, choices: Mapping[str, str]) -> str | None:
    """The option that a reply names, by its text or by its letter. Of several mentions of one kind, the last counts."""
    for letter, text in choices.items():
        if reply not in choices and _normalized(reply) == _normalized(text):
            return letter
    for pattern in _LETTER_PATTERNS:
        if letters := [letter.upper() for letter in pattern.findall(reply) if letter.upper() in choices]:
            return letters[-1]
    return None


def _normalized(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")
