"""The stock Trainer, with saves that survive a crash, a stop on request, and epochs that repeat no sample."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainingArguments

from sp_train.comm.device import current_device, peak_memory
from sp_train.comm.failures import on_first_rank
from sp_train.comm.groups import current_group
from sp_train.finetune.engine import zero_stage
from sp_train.finetune.output import Output, flush
from sp_train.finetune.progress import ProgressBar
from sp_train.finetune.recipe import RecipeError
from sp_train.finetune.resume import Progress
from sp_train.finetune.samples import Endless, EpochOrder, WithFillers
from sp_train.finetune.stopping import StopRequest


def batch_size(args: TrainingArguments) -> int:
    """Distinct samples in one step."""
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * current_group().count


def epoch_order(dataset: Any, args: TrainingArguments) -> EpochOrder | None:
    """None for a stream, which has an order of its own."""
    if isinstance(dataset, IterableDataset):
        return None
    keep = len(dataset) - (len(dataset) % batch_size(args) if args.dataloader_drop_last else 0)
    if keep == 0:
        raise RecipeError(f"dataloader_drop_last drops all {len(dataset)} samples: a step takes {batch_size(args)}.")
    seed = args.seed if args.data_seed is None else args.data_seed
    multiple = args.per_device_train_batch_size * current_group().count
    return EpochOrder(len(dataset), multiple, seed if args.train_sampling_strategy == "random" else None, keep)


class StopCallback(TrainerCallback):
    """One small collective a step: has any rank been told to stop, and how much memory has the fullest one used?"""

    def __init__(self, request: StopRequest) -> None:
        self.request = request
        self.signal_number = 0
        self.peak_mib = 0

    def on_train_begin(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)  # a resumed state comes with the earlier run's intervals

    def on_step_end(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        mine = [self.request.signal_number(), peak_memory() >> 20]
        highest = torch.tensor(mine, dtype=torch.int32, device=current_device())
        dist.all_reduce(highest, dist.ReduceOp.MAX)
        signal_number, self.peak_mib = highest.tolist()
        if signal_number and state.global_step < state.max_steps:  # after the last step, finishing is as quick
            self.signal_number = signal_number
            args.save_only_model = args.load_best_model_at_end = False
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False  # time is short

    def on_epoch_end(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        if self.signal_number:
            control.should_evaluate = False


class Finetuner(Trainer):
    def __init__(
        self, output: Output, order: EpochOrder | None, stop_callback: StopCallback, first_step: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.output, self.order, self.stop_callback = output, order, stop_callback
        self.first_step = self.saved_step = first_step
        self.staging = False
        self.train_dataset: Any = (Endless if order is None else WithFillers)(self.train_dataset)
        for stock in (ProgressCallback, PrinterCallback):
            self.pop_callback(stock)
        self.add_callback(stop_callback)
        self.add_callback(ProgressBar())

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs["peak_memory_gib"] = self.stop_callback.peak_mib / 1024
        super().log(logs, start_time)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> tuple:
        epochs, *others, max_steps = super().set_initial_training_values(args, dataloader)
        # A job that died while saving its final model has no step left, but the Trainer would take one more.
        return (epochs if self.first_step < max_steps else 0, *others, max_steps)

    def save_final_model(self) -> None:
        folder = self.output.staging / "model"
        with self._saving("the final model"):
            self.save_model(str(folder), _internal_call=True)
            if self.args.should_save:
                self.state.save_to_json(str(folder / "trainer_state.json"))
        on_first_rank(lambda: self.output.publish_model(folder.name))

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self.order

    def _get_output_dir(self, trial: Any) -> str:
        return str(self.output.staging if self.staging else self.output.path)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        args, state = self.args, self.state
        if state.global_step == self.saved_step:  # asked for at the end of the step, and again of the epoch
            return
        folder = self.output.staging / f"checkpoint-{state.global_step}"
        with self._saving(folder.name):
            super()._save_checkpoint(model, trial)
            if state.best_global_step == state.global_step:  # the Trainer has noted the staged path
                state.best_model_checkpoint = str(self.output.path / folder.name)
            if args.should_save:
                state.save_to_json(str(folder / "trainer_state.json"))
                config = args.hf_deepspeed_config.config
                optimizer = config.get("optimizer", {}).get("type", args.optim.value)
                progress = Progress(
                    state.global_step, batch_size(args), dist.get_world_size(), zero_stage(config), optimizer
                )
                progress.write(folder)
            dist.barrier()
            if args.local_process_index == 0:  # each node has a page cache of its own
                flush(folder)
            dist.barrier()
        limit, best = args.save_total_limit, state.best_model_checkpoint
        on_first_rank(lambda: self.output.publish_checkpoint(folder.name, limit, best))
        self.saved_step = state.global_step

    @contextmanager
    def _saving(self, what: str) -> Iterator[None]:
        self.staging = True
        try:
            yield
        except Exception as error:  # a full disk comes as an OSError, a RuntimeError or a SafetensorError
            free = shutil.disk_usage(self.output.path).free
            self.output.discard_staging()
            kept = self.output.checkpoints()
            raise OSError(
                f"Could not save {what} in {self.output.path}, which has {free / 2**30:.1f} GiB free: {error}\n"
                + (f"{kept[-1]} is intact, and the same command goes on from it." if kept else "Nothing is saved.")
            ) from error
        finally:
            self.staging = False
