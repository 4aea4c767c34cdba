"""Answers held-out questions with a sharded model, and scores the answers.

plan.py        puts the rows about one video or document into one batch
answers.py     runs a batch: one prefill gives its answers, its losses and its options' log-probabilities
measures.py    scores a row
evaluator.py   checks the rows, and shares the batches among the groups
folder.py      keeps the results, so that a run that was killed goes on
run.py         the command's course, from the checks to the table
report.py      means, breakdowns, the table and the plot
"""

from sp_train.evaluation.evaluator import Evaluator
from sp_train.evaluation.options import EvaluationError, EvaluationOptions, metric_names, read_options

__all__ = ["EvaluationError", "EvaluationOptions", "Evaluator", "metric_names", "read_options"]
