"""Going on from a checkpoint, also on another group size or another number of ranks."""

import argparse
import contextlib
import io
import json
import logging
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from sp_train.finetune.fsdp import SHARDS
from sp_train.finetune.recipe import RecipeError

logger = logging.getLogger(__name__)

_UNIVERSAL = "global_step_universal"  # the Trainer looks for a folder that starts with "global_step"


@dataclass(frozen=True)
class CheckpointInfo:
    """What a checkpoint has to say about itself before any weights load."""

    step: int
    batch_size: int  # distinct samples in one step
    ranks: int
    zero_stage: int | None  # None under FSDP, with divided experts
    optimizer: str

    def write(self, checkpoint: Path) -> None:
        (checkpoint / "progress.json").write_text(json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def read(cls, checkpoint: Path) -> "CheckpointInfo":
        if not (checkpoint / "progress.json").is_file():
            raise RecipeError(
                f"{checkpoint} is not a checkpoint of this command. To start from its weights, use --model."
            )
        if not ((checkpoint / "latest").is_file() or (checkpoint / SHARDS).is_dir()):
            raise RecipeError(
                f"{checkpoint} has no optimizer state, because of save_only_model. "
                "To start from its weights, pass it as --model, with another --output."
            )
        return cls(**json.loads((checkpoint / "progress.json").read_text()))

    def accumulation_for(self, micro_batch: int, groups: int) -> int:
        """The accumulation that keeps the batch size. The Trainer finds its place in the data by that size."""
        if self.batch_size % (micro_batch * groups):
            divisors = [str(n) for n in range(1, self.batch_size + 1) if self.batch_size % n == 0]
            raise RecipeError(
                f"The checkpoint was trained with {self.batch_size} samples a step, which {groups} groups with "
                f"per_device_train_batch_size={micro_batch} cannot keep. Change that, --size or the number of ranks, "
                f"so that groups x per_device_train_batch_size is one of {', '.join(divisors)}."
            )
        return self.batch_size // (micro_batch * groups)

    def needs_conversion(self, ranks: int, zero_stage: int | None, load_best: bool | None) -> bool:
        """Whether the optimizer state has to be cut anew for `ranks`. Refuses where that cannot be done."""
        if (zero_stage is None) != (self.zero_stage is None):
            written, fix = ("with", "Pass") if self.zero_stage is None else ("without", "Leave out")
            raise RecipeError(
                f"The checkpoint was written {written} divided experts, and only the same engine reads its optimizer. "
                f"{fix} --ep-size, or start a new run with the checkpoint as --model."
            )
        if zero_stage != self.zero_stage:
            raise RecipeError(
                f"The checkpoint was written under ZeRO-{self.zero_stage}, and this run uses ZeRO-{zero_stage}. "
                f"Pass a stage {self.zero_stage} config as --deepspeed."
            )
        if ranks == self.ranks or zero_stage is None:
            return False
        obstacles = {
            f"DeepSpeed converts the state of Adam only, not of {self.optimizer}": "adam" not in self.optimizer.lower(),
            "DeepSpeed converts ZeRO stages 1 to 3 only": zero_stage == 0,
            "load_best_model_at_end might have to load a checkpoint that is not converted": load_best,
        }
        for obstacle, applies in obstacles.items():
            if applies:
                raise RecipeError(f"Resume on the checkpoint's {self.ranks} ranks, not on {ranks}: {obstacle}.")
        return True


def convert_to_universal(checkpoint: Path, target: Path) -> None:
    """Writes a copy of `checkpoint` that any number of ranks can load. The original is only read."""
    from deepspeed.checkpoint import ds_to_universal

    logger.info("Converting %s for another number of ranks. This reads and writes all of it.", checkpoint)
    target.mkdir(parents=True)
    for pattern in ("trainer_state.json", "scheduler.pt", "scaler.pt", "rng_state*.pth"):
        for path in checkpoint.glob(pattern):
            shutil.copy(path, target)
    options = argparse.Namespace(
        input_folder=str(checkpoint / (checkpoint / "latest").read_text().strip()),
        output_folder=str(target / _UNIVERSAL),
        num_extract_workers=1,  # more would fork a process that holds a device
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        ds_to_universal.main(options)


class MendUniversalLoad(TrainerCallback):
    """Undoes two faults in how ZeRO-3 loads a universal checkpoint. Either makes weights drift, unseen in the loss."""

    def __init__(self, converted: Path) -> None:
        self.saved = converted / _UNIVERSAL / "zero" / "optimizer_state.pt"

    def on_train_begin(self, args: Any, state: Any, control: Any, *, optimizer: Any, **kwargs: Any) -> None:
        while hasattr(optimizer, "optimizer"):  # Accelerate's wrapper, then DeepSpeed's
            optimizer = optimizer.optimizer
        # All partitions are handed one `step` tensor, and each then increments it in place.
        for partition in optimizer.state.values():
            if torch.is_tensor(partition.get("step")):
                partition["step"] = partition["step"].clone()
        # All parameter groups are handed the first one's settings, so norms and biases would get weight decay.
        saved_groups = torch.load(self.saved, map_location="cpu", mmap=True, weights_only=False)["param_groups"]
        for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})
