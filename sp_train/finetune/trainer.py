"""The stock Trainer's loop, around a step of our own.

get_batch_samples   fetches the step's micro-batches, with no pixels, and counts their labels over all groups
training_step       looks for a stop signal, takes one's pixels and runs it; the engine steps inside the last
_finish_step        adds up the step's figures, and decides on a checkpoint by the clock
"""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import Sampler
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainingArguments

from sp_train.comm.device import peak_memory
from sp_train.comm.failures import on_every_rank
from sp_train.comm.groups import current_group
from sp_train.finetune.fsdp import FsdpTrainer
from sp_train.finetune.meters import FlopCounter, Interval, SkippedSteps, Sums, means_over
from sp_train.finetune.objectives import Batch, Objective
from sp_train.finetune.progress import ProgressBar
from sp_train.finetune.samples import Endless, WithDummies, eval_order
from sp_train.finetune.saving import SavingTrainer
from sp_train.finetune.stopping import StopRequest
from sp_train.trainers.pixels import with_pixels


class _Load(NamedTuple):
    """What one group has to do in a step."""

    counts: list[int]  # the objective's, for each micro-batch
    tokens: int
    flops: float


class _Report(NamedTuple):
    """What one rank has to say at the end of a step."""

    sums: tuple[dict[str, float], int]
    waited: float
    peak_memory: int
    seconds_unsaved: float


@dataclass
class _Step:
    started: float
    waited: float  # for data, in seconds
    needed: deque[bool]  # for each micro-batch to come, whether any group has something to learn from its own
    count_per_group: float  # the objective's, in the mean
    tokens: int
    flops: float
    sums: Sums = field(default_factory=Sums)


class Finetuner(SavingTrainer):
    """`order` is None for a stream. The other keywords are `SavingTrainer`'s and the Trainer's."""

    def __init__(
        self,
        objective: Objective,
        order: Sampler | None,
        flops: FlopCounter,
        stop_request: StopRequest,
        save_minutes: float | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.objective, self.flops, self.stop_request = objective, flops, stop_request
        self.save_minutes = None if self.args.save_strategy == "no" else save_minutes
        self.loss_is_scaled_for_ga = True
        self.since_log, self.since_start, self.skipped = Interval(), Interval(), SkippedSteps(self.args.fp16)
        self.peak_memory = 0

        self.train_sampler = order
        self.train_dataset: Any = (Endless if order is None else WithDummies)(self.train_dataset)
        if self.eval_dataset is not None:
            self.eval_sampler = eval_order(self.eval_dataset, self.args)
            self.eval_dataset: Any = WithDummies(self.eval_dataset)
        for stock in (ProgressCallback, PrinterCallback):
            self.pop_callback(stock)
        self.add_callback(_PresentIntervals())
        self.add_callback(ProgressBar())

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> tuple:
        epochs, *others, max_steps = super().set_initial_training_values(args, dataloader)
        # A job that died while saving its final model has no step left, but the Trainer would take one more.
        return (epochs if self.first_step < max_steps else 0, *others, max_steps)

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any) -> tuple[list, None]:
        self.stop_request.check()
        started, group = time.monotonic(), current_group()
        batches = list(itertools.islice(epoch_iterator, num_batches))
        waited = time.monotonic() - started

        loads = on_every_rank(lambda: self._load_of(batches))[:: group.size]
        needed = [any(counts) for counts in zip(*(load.counts for load in loads), strict=True)]
        needed[-1:] = [True]  # the engine steps in the last one's backward
        counted = loads if self.args.average_tokens_across_devices else [loads[group.index]]
        count_per_group = max(sum(sum(load.counts) for load in counted), 1) / len(counted)
        tokens, flops = sum(load.tokens for load in loads), sum(load.flops for load in loads)
        self.step = _Step(started, waited, deque(needed), count_per_group, tokens, flops)
        return batches, None

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: None = None) -> Tensor:
        to_come = self.step.needed
        if to_come.popleft():
            self.stop_request.check()
            asked = time.monotonic()
            inputs = with_pixels(inputs)
            self.step.waited += time.monotonic() - asked
            # Dropout then owes nothing to what ran before: to evaluations, loaders, or a step that was given up.
            transformers.set_seed(hash((self.args.seed, self.state.global_step, len(to_come))) % 2**32)
            super().training_step(model, inputs)
        if not to_come:
            self._finish_step()
        return torch.zeros((), device=self.args.device)  # the Trainer's running sum never recovers from a NaN

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        count, means = self.objective.count(inputs), self.objective(model, inputs)
        self.step.sums.add(means, count)
        return means["loss"] * (count / self.step.count_per_group)  # the engine takes the mean over the groups

    def floating_point_ops(self, inputs: Batch) -> int:
        return 0  # counted for whole steps, with attention

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self.eval_sums = Sums()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        means = means_over(on_every_rank(self.eval_sums.read)[:: current_group().size])
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in means.items()})
        return output

    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> tuple[None, None, None]:
        if self.state.global_step < self.state.max_steps:  # after the last step, a requeued job would not evaluate
            self.stop_request.check()
        inputs = with_pixels(inputs)
        with torch.no_grad():
            self.eval_sums.add(self.objective(model, self.on_device(inputs)), self.objective.count(inputs))
        return None, None, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self.since_log.means() | self.since_log.speed()
            logs |= {"peak_memory_gib": self.peak_memory / 2**30, "skipped_steps": self.skipped_steps}
            self.since_log = Interval()
        if "train_loss" in logs and self.since_start.finite_steps:
            logs["train_loss"] = self.since_start.means()["loss"]
        super().log(logs, start_time)

    def _load_of(self, batches: list[Batch]) -> _Load:
        counts = [self.objective.count(batch) for batch in batches]
        real = list(itertools.compress(batches, counts))
        masks = [batch["attention_mask"] for batch in real]
        with_padding = self.args.include_num_input_tokens_seen == "all"
        tokens = sum(mask.numel() if with_padding else int(mask.sum()) for mask in masks)
        return _Load(counts, tokens, sum(map(self.flops.of_batch, real)))

    def _finish_step(self) -> None:
        step, state = self.step, self.state
        reports = on_every_rank(
            lambda: _Report(step.sums.read(), step.waited, peak_memory(), time.monotonic() - self.saved_at)
        )
        means = means_over([report.sums for report in reports[:: current_group().size]])
        self.skipped.note(state.global_step + 1, means["loss"], self.end_step())

        seconds, waited = time.monotonic() - step.started, max(report.waited for report in reports)
        for interval in (self.since_log, self.since_start):
            interval.add(means, step.flops, seconds, waited)
        self.peak_memory = max(report.peak_memory for report in reports)
        state.num_input_tokens_seen += step.tokens
        state.total_flos += step.flops
        if self.save_minutes and reports[0].seconds_unsaved >= 60 * self.save_minutes:
            self.control.should_save = True


class FsdpFinetuner(Finetuner, FsdpTrainer):
    """For a model with divided experts. Its optimizer steps after `_finish_step`."""


class _PresentIntervals(TrainerCallback):
    """A resumed state comes with the earlier run's intervals for logging, evaluating and saving."""

    def on_train_begin(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)
