"""The Trainer's saves, made to survive a crash: staged, checksummed, flushed, and only then named."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from sp_train.comm.failures import on_first_rank
from sp_train.finetune.base_trainer import ExtensibleTrainer
from sp_train.finetune.checksums import write_checksums
from sp_train.finetune.engine import zero_stage
from sp_train.finetune.output import Output, flush
from sp_train.finetune.resume import CheckpointInfo
from sp_train.finetune.samples import batch_size
from sp_train.models.loading.adapter import SUBFOLDER, BaseChanges


class SavingTrainer(ExtensibleTrainer):
    """`first_step` is the step that the run goes on from. `base_changes` are saved beside an adapter."""

    def __init__(self, output: Output, first_step: int, base_changes: BaseChanges | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output, self.base_changes = output, base_changes
        self.first_step = self.saved_step = first_step
        self.saved_at = time.monotonic()

    def save_checkpoint(self) -> None:
        args, state = self.args, self.state
        if state.global_step == self.saved_step:  # asked for at the end of the step, and again of the epoch
            return
        folder = self.output.staging / f"checkpoint-{state.global_step}"
        with self._saving(folder.name):
            self.write_checkpoint(self.output.staging)
            if state.best_global_step == state.global_step:  # the Trainer has noted the staged path
                state.best_model_checkpoint = str(self.output.path / folder.name)
            if args.should_save:
                state.save_to_json(str(folder / "trainer_state.json"))
                self._checkpoint_info().write(folder)
            dist.barrier()
            if args.local_process_index == 0:  # each node has a page cache of its own
                flush(folder)
            dist.barrier()
            write_checksums(folder)
        limit, best = args.save_total_limit, state.best_model_checkpoint
        on_first_rank(lambda: self.output.publish_checkpoint(folder.name, limit, best))
        self.saved_step, self.saved_at = state.global_step, time.monotonic()

    def save_last_whole_step(self) -> None:
        """For a stop. Part of the next step may have run, but it has only summed gradients, and those are not saved."""
        if self.args.save_only_model:
            self.args.save_only_model, self.saved_step = False, self.first_step
        self.save_checkpoint()

    def save_final_model(self) -> None:
        folder = self.output.staging / "model"
        with self._saving("the final model"):
            self.write_model(folder)
            if self.args.should_save:
                self.state.save_to_json(str(folder / "trainer_state.json"))
        on_first_rank(lambda: self.output.publish_model(folder.name))

    def write_weights(self, folder: str, weights: dict[str, Tensor]) -> None:
        super().write_weights(folder, _tied_again(weights, self.model))
        if self.base_changes:
            (Path(folder) / SUBFOLDER).mkdir()
            for path in Path(folder).glob("adapter_*"):
                path.rename(path.parent / SUBFOLDER / path.name)
            self.base_changes.write(Path(folder), self.model.name_or_path)

    def _checkpoint_info(self) -> CheckpointInfo:
        stage, optimizer = None, self.args.optim.value
        if self.is_deepspeed_enabled:
            config = self.args.hf_deepspeed_config.config
            stage, optimizer = zero_stage(config), config.get("optimizer", {}).get("type", optimizer)
        return CheckpointInfo(self.state.global_step, batch_size(self.args), dist.get_world_size(), stage, optimizer)

    @contextmanager
    def _saving(self, what: str) -> Iterator[None]:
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


def _tied_again(weights: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """The engine hands over a copy of a parameter under each of its names, and transformers would save them all."""
    copies: dict[nn.Parameter, Tensor] = {}
    named = model.named_parameters(remove_duplicate=False)
    return weights | {name: copies.setdefault(parameter, weights[name]) for name, parameter in named if name in weights}
