"""Saves that survive a crash: each is staged, checksummed, flushed, and only then named."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from sp_train.comm.failures import on_first_rank
from sp_train.finetune.checksums import write_checksums
from sp_train.finetune.model_files import ModelFiles
from sp_train.finetune.output import Output, flush
from sp_train.finetune.resume import CheckpointInfo


class Saver:
    """Every rank calls its methods, with the `Finetuner`. `start` describes the run as it starts or goes on."""

    def __init__(self, output: Output, files: ModelFiles, start: CheckpointInfo, minutes: float | None) -> None:
        self.output, self.files, self.start, self.minutes = output, files, start, minutes
        self._saved_step, self._saved_at = start.step, time.monotonic()

    def is_due(self) -> bool:
        """By this rank's clock."""
        return self.minutes is not None and time.monotonic() - self._saved_at >= 60 * self.minutes

    def save_checkpoint(self, trainer: Any) -> None:
        args, state = trainer.args, trainer.state
        if state.global_step == self._saved_step:  # asked for at the end of the step, and again of the epoch
            return
        folder = self.output.staging / f"checkpoint-{state.global_step}"
        with self._explaining_failure(folder.name):
            trainer.write_checkpoint(self.output.staging)
            if state.best_global_step == state.global_step:  # the Trainer has noted the staged path
                state.best_model_checkpoint = str(self.output.path / folder.name)
            if args.should_save:
                state.save_to_json(str(folder / "trainer_state.json"))
                replace(self.start, step=state.global_step).write(folder)
            dist.barrier()
            if args.local_process_index == 0:  # each node has a page cache of its own
                flush(folder)
            dist.barrier()
            write_checksums(folder)
        limit, best = args.save_total_limit, state.best_model_checkpoint
        on_first_rank(lambda: self.output.publish_checkpoint(folder.name, limit, best))
        self._saved_step, self._saved_at = state.global_step, time.monotonic()

    def save_last_whole_step(self, trainer: Any) -> None:
        """For a stop. Part of the next step may have run, but it has only summed gradients, and those are not saved."""
        if trainer.args.save_only_model:
            trainer.args.save_only_model, self._saved_step = False, self.start.step
        self.save_checkpoint(trainer)

    def save_final_model(self, trainer: Any) -> None:
        folder = self.output.staging / "model"
        with self._explaining_failure("the final model"):
            trainer.write_model(folder)
            if trainer.args.should_save:
                trainer.state.save_to_json(str(folder / "trainer_state.json"))
        on_first_rank(lambda: self.output.publish_model(folder.name))

    @contextmanager
    def _explaining_failure(self, what: str) -> Iterator[None]:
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
