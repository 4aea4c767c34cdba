"""The accounts of one optimizer step, alike on all ranks: what each micro-batch weighs, and what came of it."""

import itertools
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from transformers import TrainingArguments

from sp_train.comm.device import peak_memory
from sp_train.comm.failures import on_every_rank
from sp_train.comm.groups import current_group
from sp_train.finetune.meters import FlopCounter, Sums, means_over
from sp_train.finetune.objectives import Batch, Objective


class _Work(NamedTuple):
    """What one group has to do in a step."""

    counts: list[int]  # the objective's, for each micro-batch
    tokens: int
    flops: float


class StepSummary(NamedTuple):
    means: dict[str, float]
    seconds: float
    waited: float  # for data, on the slowest rank
    peak_memory: int  # of the fullest rank
    save_is_due: bool  # by the first rank's clock


@dataclass
class Step:
    started: float
    waited: float  # for data, in seconds
    to_run: deque[bool]  # for each micro-batch to come, whether any group has something to learn from its own
    count_per_group: float  # the objective's, in the mean
    is_empty: bool  # no group has anything to learn, since every sample turned out to be bad
    tokens: int
    flops: float
    sums: Sums = field(default_factory=Sums)

    @classmethod
    def begin(
        cls, batches: list[Batch], objective: Objective, flops: FlopCounter, args: TrainingArguments, started: float
    ) -> "Step":
        """Counts the labels of this group's `batches`, and of the other groups'. Every rank calls it."""
        waited, group = time.monotonic() - started, current_group()

        def own_work() -> _Work:
            counts = [objective.count(batch) for batch in batches]
            real = list(itertools.compress(batches, counts))
            masks = [batch["attention_mask"] for batch in real]
            with_padding = args.include_num_input_tokens_seen == "all"
            tokens = sum(mask.numel() if with_padding else int(mask.sum()) for mask in masks)
            return _Work(counts, tokens, sum(map(flops.of_batch, real)))

        groups = on_every_rank(own_work)[:: group.size]
        to_run = [any(counts) for counts in zip(*(work.counts for work in groups), strict=True)]
        is_empty = not any(to_run)
        to_run[-1:] = [not is_empty]  # the engine steps in the last one's backward
        counted = groups if args.average_tokens_across_devices else [groups[group.index]]
        count_per_group = max(sum(sum(work.counts) for work in counted), 1) / len(counted)
        tokens, total = sum(work.tokens for work in groups), sum(work.flops for work in groups)
        return cls(started, waited, deque(to_run), count_per_group, is_empty, tokens, total)

    def end(self, save_is_due: bool) -> StepSummary:
        """Every rank calls it, after the last micro-batch."""
        reports = on_every_rank(lambda: (self.sums.read(), self.waited, peak_memory(), save_is_due))
        sums, waits, peaks, due = zip(*reports, strict=True)
        means = means_over(list(sums[:: current_group().size]))
        return StepSummary(means, time.monotonic() - self.started, max(waits), max(peaks), due[0])
