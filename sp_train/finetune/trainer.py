"""The stock Trainer's loop, around a loader, a step and saves of our own.

get_batch_samples   fetches a step's micro-batches, with no pixels, and counts their labels over all groups
training_step       looks for a stop signal, takes one's pixels and runs it; DeepSpeed steps inside the last
_finish_step        adds up the step's figures, and decides on a checkpoint by the clock
"""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainingArguments

from sp_train.comm.failures import on_every_rank
from sp_train.comm.groups import current_group
from sp_train.compat.patching import shadowed
from sp_train.evaluation import Evaluator
from sp_train.finetune.loader import Loader
from sp_train.finetune.meters import FlopCounter, Interval, SkippedSteps, Sums, means_over
from sp_train.finetune.objectives import Batch, Objective
from sp_train.finetune.optimizer import MUON, customized
from sp_train.finetune.progress import ProgressBar
from sp_train.finetune.recipe import Recipe
from sp_train.finetune.saving import Saver
from sp_train.finetune.step import Step
from sp_train.finetune.stopping import StopRequest
from sp_train.models.parts import find_sharded
from sp_train.trainers.reading import with_pixels

logger = logging.getLogger(__name__)

Method = TypeVar("Method", bound=Callable[..., Any])


def overrides(method: Method) -> Method:
    """If the Trainer dropped a method, ours would never be called, and the run would be wrong without a word."""
    if not hasattr(Trainer, method.__name__):
        raise ImportError(
            f"sp-train finetune needs Trainer.{method.__name__}, which transformers {transformers.__version__} does "
            "not have. Install a newer sp_train, or an older transformers."
        )
    return method


class Finetuner(Trainer):
    """`evaluator` has the measures beside the loss. The keywords are the Trainer's."""

    def __init__(
        self,
        recipe: Recipe,
        objective: Objective,
        loader: Loader,
        eval_loader: Loader | None,
        flops: FlopCounter,
        saver: Saver,
        stop_request: StopRequest,
        evaluator: Evaluator | None,
        **kwargs: Any,
    ) -> None:
        held_out = eval_loader.dataset if eval_loader is not None else None
        super().__init__(train_dataset=loader.dataset, eval_dataset=held_out, **kwargs)
        self.recipe, self.objective, self.flops = recipe, objective, flops
        self.loader, self.eval_loader = loader, eval_loader
        self.saver, self.stop_request, self.evaluator = saver, stop_request, evaluator
        self.loss_is_scaled_for_ga, self.label_smoother = True, None  # the objective sees to both
        self.since_log, self.since_start, self.skipped = Interval(), Interval(), SkippedSteps(self.args.fp16)
        self.peak_memory = 0
        self._staging: Path | None = None

        for stock in (ProgressCallback, PrinterCallback):
            self.pop_callback(stock)
        self.add_callback(_PresentIntervals())
        self.add_callback(ProgressBar())

    # Before the first step

    @overrides
    def get_train_dataloader(self) -> Any:
        return self.loader

    @overrides
    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self.loader.skipping(num_batches)

    @overrides
    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return self.eval_loader

    @overrides
    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        if self.optimizer is None:
            stock, model = super().create_optimizer(*args, **kwargs), find_sharded(self.model)
            self.optimizer: Any = customized(stock, model, self.saver.start.optimizer, self.recipe.learning_rates)
        return self.optimizer

    @overrides
    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> tuple:
        epochs, *others, max_steps = super().set_initial_training_values(args, dataloader)
        # A job that died while saving its final model has no step left, but the Trainer would take one more.
        return (epochs if self.saver.start.step < max_steps else 0, *others, max_steps)

    # A step

    @overrides
    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any) -> tuple[list, None]:
        self.stop_request.check()
        started = time.monotonic()
        batches = list(itertools.islice(epoch_iterator, num_batches))
        if self.recipe.data_options.skip_bad_rows:  # a sample whose frames do not decode must not be counted
            batches = [with_pixels(batch) for batch in batches]
        self.step = Step.begin(batches, self.objective, self.flops, self.args, started)
        return batches, None

    @overrides
    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: None = None) -> Tensor:
        to_run = self.step.to_run
        if to_run.popleft():
            self.stop_request.check()
            asked = time.monotonic()
            inputs = with_pixels(inputs)
            self.step.waited += time.monotonic() - asked
            # Dropout then owes nothing to what ran before: to evaluations, loaders, or a step that was given up.
            transformers.set_seed(hash((self.args.seed, self.state.global_step, len(to_run))) % 2**32)
            super().training_step(model, inputs)
        if not to_run:
            self._finish_step()
        return torch.zeros((), device=self.args.device)  # the Trainer's running sum never recovers from a NaN

    @overrides
    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        count, means = self.objective.count(inputs), self.objective(model, inputs)
        self.step.sums.add(means, count)
        return means["loss"] * (count / self.step.count_per_group)  # the engine takes the mean over the groups

    def _finish_step(self) -> None:
        step, state = self.step, self.state
        result = step.end(self.saver.is_due())
        if step.is_empty:
            logger.info("Step %d changes no weight: all of its samples are bad.", state.global_step + 1)
        else:
            self.skipped.note(state.global_step + 1, result.means["loss"], self.is_step_applied())
            for interval in (self.since_log, self.since_start):
                interval.add(result.means, step.flops, result.seconds, result.waited)
        self.peak_memory = result.peak_memory
        state.num_input_tokens_seen += step.tokens
        state.total_flos += step.flops
        self.control.should_save |= result.save_is_due and self.args.save_strategy != "no"

    def is_step_applied(self) -> bool:
        """Called once after a step's last backward. It is false if the gradients are not finite."""
        return self.deepspeed.was_step_applied()

    @property
    def skipped_steps(self) -> int:
        return self.deepspeed.skipped_steps

    @overrides
    def floating_point_ops(self, inputs: Batch) -> int:
        return 0  # counted for whole steps, with attention

    @overrides
    def _track_num_input_tokens(self, inputs: Any) -> None:
        """The stock count includes dummy samples, and the micro-batches of a step that was given up."""

    # Evaluating and logging

    @overrides
    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self.eval_sums = Sums()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        means = means_over(on_every_rank(self.eval_sums.read)[:: current_group().size])
        metrics = means | (self.evaluator.metrics(self.model) if self.evaluator else {})
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    @overrides
    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> tuple[None, None, None]:
        if self.state.global_step < self.state.max_steps:  # after the last step, a requeued job would not evaluate
            self.stop_request.check()
        inputs = with_pixels(inputs)
        with torch.no_grad():
            self.eval_sums.add(self.objective(model, self._prepare_inputs(inputs)), self.objective.count(inputs))
        return None, None, None

    @overrides
    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            if not self.since_log.steps:
                self.control.should_log = False
                return
            logs |= self.since_log.means() | self.since_log.speed()
            logs |= {"peak_memory_gib": self.peak_memory / 2**30, "skipped_steps": self.skipped_steps}
            if self.saver.start.optimizer == MUON:  # DeepSpeed takes the norm of the updates
                logs.pop("grad_norm", None)
            self.since_log = Interval()
        if "train_loss" in logs and self.since_start.finite_steps:
            logs["train_loss"] = self.since_start.means()["loss"]
        super().log(logs, start_time)

    # Saving. The Trainer asks the saver for a checkpoint, which has these methods write it where it is staged.

    @overrides
    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.saver.save_checkpoint(self)

    def write_checkpoint(self, parent: Path) -> None:
        """Writes the stock checkpoint to `parent/checkpoint-N`."""
        self._staging = parent
        super()._save_checkpoint(self.model_wrapped, trial=None)
        self._staging = None

    @overrides
    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or self.args.output_dir)

    def write_model(self, folder: Path) -> None:
        self.save_model(str(folder), _internal_call=True)  # with no upload

    @overrides
    def _save(self, output_dir: str, state_dict: dict[str, Tensor]) -> None:
        """Called with the gathered weights."""
        if self.args.should_save:
            self.saver.files.write(self.model, Path(output_dir), state_dict)
            with shadowed(self.args, "hub_token", None):  # the folder may be published
                torch.save(self.args, Path(output_dir, "training_args.bin"))

    def upload(self) -> None:
        """Pushes the final model to the Hub. The Trainer would first save it again, over the files that are whole."""
        with shadowed(self, "save_model", lambda **_: None):
            self.push_to_hub()


class _PresentIntervals(TrainerCallback):
    """A resumed state comes with the earlier run's intervals for logging, evaluating and saving."""

    def on_train_begin(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)
