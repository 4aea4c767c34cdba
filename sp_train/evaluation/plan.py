"""Puts the rows into batches. Rows about one video or document stay together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    shortest: int  # the tokens of its shortest sample
    longest: int
    unshared: int  # the tokens of all its samples
    alone: int  # the same, with what they share counted once
    added: int  # the same, less what they share with the row before it on that subject


def costs_of(requests: Iterator[tuple[int, Request]]) -> Iterator[Cost]:
    """For the rows on one subject, each beside its index."""
    before = np.empty(0, dtype=np.int64)
    for row, request in requests:
        lengths = [len(sample.input_ids) for sample in request.samples]
        blocks = np.unique(np.concatenate([prefix_hashes(sample.input_ids) for sample in request.samples]))
        alone = len(blocks) * BLOCK_TOKENS + sum(length % BLOCK_TOKENS for length in lengths)
        added = alone - int(np.isin(blocks, before).sum()) * BLOCK_TOKENS
        yield Cost(
            row, request.prompt is not None, len(lengths), min(lengths), max(lengths), sum(lengths), alone, added
        )
        before = blocks


def rotary_threshold(config: Any) -> float:
    """The length beyond which a language model rescales its rotary positions. It does so for a whole batch."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for own in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        if own.get("rope_type") == "longrope":
            return own["original_max_position_embeddings"]
        if own.get("rope_type") == "dynamic":
            return config.max_position_embeddings
    return math.inf


class _Batch(NamedTuple):
    rows: list[Cost]
    tokens: int  # that the model runs for them

    def join(self, other: "_Batch") -> "_Batch":
        return _Batch(self.rows + other.rows, self.tokens + other.tokens)


@dataclass(frozen=True)
class Planner:
    options: EvaluationOptions
    shares_prefixes: bool
    groups: int = 1
    rotary_threshold: float = math.inf

    def batches(self, subjects: Sequence[Sequence[Cost]]) -> list[list[Cost]]:
        """The longest come first, so that a lack of memory shows at once, and a round's batches take equally long."""
        parts = sorted((part for rows in subjects for part in self._parts(rows)), key=lambda part: -part.tokens)
        most_rows = min(self.options.batch_size, math.ceil(sum(map(len, subjects)) / self.groups))
        batches: list[_Batch] = []
        for part in parts:
            if batches and self._allows(batches[-1].join(part), most_rows, self.options.batch_tokens):
                batches[-1] = batches[-1].join(part)
            else:
                batches.append(part)
        return [batch.rows for batch in batches]

    def _parts(self, rows: Sequence[Cost]) -> list[_Batch]:
        """One subject's rows. However long the first of a part is, the others may add `batch_tokens` to it."""
        parts: list[_Batch] = []
        most_tokens = 0
        for row in rows:
            alone, added = (row.alone, row.added) if self.shares_prefixes else (row.unshared, row.unshared)
            if parts and self._allows(
                joined := parts[-1].join(_Batch([row], added)), self.options.batch_size, most_tokens
            ):
                parts[-1] = joined
            else:
                parts.append(_Batch([row], alone))
                most_tokens = alone + self.options.batch_tokens
        return parts

    def _allows(self, batch: _Batch, most_rows: int, most_tokens: int) -> bool:
        shortest, longest = min(row.shortest for row in batch.rows), max(row.longest for row in batch.rows)
        if shortest <= self.rotary_threshold < longest + self.options.max_new_tokens:
            return False  # a short row would get a long one's positions
        ids = sum(row.samples for row in batch.rows) * longest
        return len(batch.rows) <= most_rows and batch.tokens <= most_tokens and ids <= MOST_IDS
