"""Checks the rows, and puts them into batches. Rows about one video or document stay together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sp_train.data.prefixes import BLOCK_TOKENS, prefix_hashes
from sp_train.evaluation.answers import Request
from sp_train.evaluation.options import EvaluationOptions

MOST_IDS = 2**26  # in a padded batch. Every rank holds its ids, labels and positions whole.


class Cost(NamedTuple):
    """What it takes to run one row."""

    row: int  # its index in the data
    generates: bool
    samples: int
    width: int  # the tokens of its longest sample
    unshared: int  # the tokens of all its samples
    alone: int  # the same, with what they share counted once
    added: int  # the same, less what they share with the row before it on that subject


def costs_of(requests: Iterator[tuple[int, Request]]) -> Iterator[Cost]:
    """For the rows on one subject, each beside its index."""
    before = np.empty(0, dtype=np.int64)
    for index, request in requests:
        lengths = [len(sample.input_ids) for sample in request.samples]
        blocks = np.unique(np.concatenate([prefix_hashes(sample.input_ids) for sample in request.samples]))
        alone = len(blocks) * BLOCK_TOKENS + sum(length % BLOCK_TOKENS for length in lengths)
        added = alone - int(np.isin(blocks, before).sum()) * BLOCK_TOKENS
        yield Cost(index, request.prompt is not None, len(lengths), max(lengths), sum(lengths), alone, added)
        before = blocks


@dataclass
class _Run:
    """Rows that share a batch."""

    rows: list[Cost]
    tokens: int  # that the model runs for them

    def takes(self, rows: Sequence[Cost], tokens: int, most_rows: int, most_tokens: int) -> bool:
        both = [*self.rows, *rows]
        ids = sum(row.samples for row in both) * max(row.width for row in both)
        return len(both) <= most_rows and self.tokens + tokens <= most_tokens and ids <= MOST_IDS


def plan_batches(
    subjects: Sequence[Sequence[Cost]], options: EvaluationOptions, shares_prefixes: bool, groups: int
) -> list[list[Cost]]:
    """The longest come first, so that a lack of memory shows at once, and the groups' batches take equally long."""
    runs = [run for rows in subjects if rows for run in _cut(rows, options, shares_prefixes)]
    runs.sort(key=lambda run: -run.tokens)
    most_rows = min(options.batch_size, -(-sum(map(len, subjects)) // groups))
    batches: list[_Run] = []
    for run in runs:
        if batches and batches[-1].takes(run.rows, run.tokens, most_rows, options.batch_tokens):
            batches[-1] = _Run(batches[-1].rows + run.rows, batches[-1].tokens + run.tokens)
        else:
            batches.append(run)
    return [batch.rows for batch in batches]


def _cut(rows: Sequence[Cost], options: EvaluationOptions, shares_prefixes: bool) -> list[_Run]:
    """However long a subject's first row is, the others may add `batch_tokens` to it."""
    runs: list[_Run] = []
    most_tokens = 0
    for row in rows:
        alone, added = (row.alone, row.added) if shares_prefixes else (row.unshared, row.unshared)
        if runs and runs[-1].takes([row], added, options.batch_size, most_tokens):
            runs[-1] = _Run([*runs[-1].rows, row], runs[-1].tokens + added)
        else:
            runs.append(_Run([row], alone))
            most_tokens = alone + options.batch_tokens
    return runs
