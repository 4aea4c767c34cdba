"""Going on from a checkpoint, also on another group size or another number of ranks."""

import argparse
import contextlib
import io
import json
import logging
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

from sp_train.comm.failures import on_first_rank
from sp_train.comm.groups import current_group
from sp_train.finetune.checksums import last_undamaged
from sp_train.finetune.engine import zero_stage
from sp_train.finetune.identity import FIXED_BY_CHECKPOINT, MODEL_CONTENTS, differences
from sp_train.finetune.optimizer import ADAMW
from sp_train.finetune.output import Output, Permission, record_of
from sp_train.finetune.recipe import Recipe, RecipeError
from sp_train.finetune.samples import tokens_before
from sp_train.finetune.shared_folder import require_shared
from sp_train.models.loading.adapter import SavedAdapter

logger = logging.getLogger(__name__)

SHARDS = "fsdp"  # in a checkpoint with divided experts: the weights and optimizer states, which any layout can read
_UNIVERSAL = "global_step_universal"  # the Trainer looks for a folder that starts with "global_step"


@dataclass(frozen=True)
class Start:
    """Where a run starts: at a checkpoint, or with none at its first step."""

    checkpoint: Path | None = None
    step: int = 0
    needs_conversion: bool = False  # for another number of ranks
    damaged: list[Path] = field(default_factory=list)  # later checkpoints

    @property
    def settings(self) -> dict[str, Any] | None:
        """Those of the run that saved the checkpoint, if they are known."""
        record = record_of(self.checkpoint) if self.checkpoint else None
        return record and record["settings"]

    def check_contents(self, output: Output, settings: dict[str, Any], permission: Permission) -> None:
        """Refuses to go on from files that have changed. Another run's checkpoint may get other data and steps."""
        output.check_reuse(settings, permission)
        changed = differences(self.settings, settings) if self.settings else {}
        for name, change in changed.items():
            if name.startswith(FIXED_BY_CHECKPOINT) or (name == MODEL_CONTENTS and permission != "resume"):
                raise RecipeError(
                    f"Cannot go on from {self.checkpoint}: {change}. To start from its weights, use --model."
                )

    def check_samples(self, recipe: Recipe, dataset: Any, args: TrainingArguments) -> None:
        """An older release may have made other samples of the same files. Its count of tokens tells."""
        if not (self.checkpoint and self.settings) or MODEL_CONTENTS in self.settings:
            return
        if self.checkpoint.parent != recipe.output:  # another run's, which may have had other data
            return
        options = recipe.data_options
        if options.streaming:  # it has no lengths to count, and these decide which samples there are
            has_changed = bool(options.joins_samples or options.max_length)
        else:
            seen = json.loads((self.checkpoint / "trainer_state.json").read_text())["num_input_tokens_seen"]
            is_counted = args.include_num_input_tokens_seen == "non_padding"
            has_changed = is_counted and seen not in tokens_before(self.step, dataset, args)
        if has_changed:
            raise RecipeError(
                f"An older release saved {self.checkpoint}, and this one may make other samples of the same data, so "
                "that some would be repeated or lost. Pass --resume to go on all the same."
            )

    def adapter_config(self) -> Any:
        """That of the checkpoint's adapter, if it has one. An older release may have chosen other targets."""
        adapter = SavedAdapter.find(str(self.checkpoint)) if self.checkpoint else None
        return adapter and adapter.config

    def prepare(self, trainer: Trainer, staging: Path) -> Path | None:
        """The checkpoint for the Trainer to load, converted if need be."""
        if self.checkpoint is None or not self.needs_conversion:
            return self.checkpoint
        original, converted = self.checkpoint, staging / "universal"
        on_first_rank(lambda: _convert_to_universal(original, converted))
        trainer.add_callback(_MendUniversalLoad(converted))
        return converted


def find_start(
    recipe: Recipe,
    output: Output,
    settings: dict[str, Any],
    permission: Permission,
    training: dict[str, Any],
    config: dict[str, Any] | None,
) -> Start:
    """Claims the output folder, on every rank. To go on from a checkpoint, it changes `training` and `config`."""
    candidates = on_first_rank(lambda: _claim(output, recipe, settings, permission))
    require_shared(output.lock_file)
    if not candidates:
        return Start()
    checkpoint = last_undamaged(candidates)
    saved = on_first_rank(lambda: CheckpointInfo.read(checkpoint))
    steps = saved.accumulation_for(training["per_device_train_batch_size"], current_group().count)
    stage = zero_stage(config) if config else None
    convert = saved.needs_conversion(dist.get_world_size(), stage, training.get("load_best_model_at_end"))
    logger.info("Resuming from %s.", checkpoint)
    if steps != training["gradient_accumulation_steps"]:
        logger.info("gradient_accumulation_steps becomes %d, to keep %d samples a step.", steps, saved.batch_size)
    training |= {"gradient_accumulation_steps": steps, "eval_on_start": False}
    if config:
        config.setdefault("checkpoint", {})["load_universal"] = convert
    return Start(checkpoint, saved.step, convert, damaged=candidates[candidates.index(checkpoint) + 1 :])


def _claim(output: Output, recipe: Recipe, settings: dict[str, Any], permission: Permission) -> list[Path]:
    """The checkpoints to start from, oldest first: the folder's own, or else the one that the recipe names."""
    named = recipe.training.get("resume_from_checkpoint")
    named = Path(named).expanduser() if named else None
    for source in filter(None, (Path(recipe.model), named)):
        if permission == "overwrite" and output.would_clear(source):
            raise RecipeError(
                f"--overwrite would delete {source}, which this run starts from. Choose another --output."
            )
    own = output.claim(settings, permission)
    if own and named and named.resolve().parent == own.resolve().parent and named.name != own.name:
        raise RecipeError(f"Going on from {named} would overwrite later checkpoints. Choose another --output.")
    if own:
        return output.checkpoints()
    return [named] if named else []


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
        is_adam = self.optimizer.lower() in (*ADAMW, "adam", "adamw")
        obstacles = {
            f"DeepSpeed converts the state of Adam only, not of {self.optimizer}": not is_adam,
            "DeepSpeed converts ZeRO stages 1 to 3 only": zero_stage == 0,
            "load_best_model_at_end might have to load a checkpoint that is not converted": load_best,
        }
        for obstacle, applies in obstacles.items():
            if applies:
                raise RecipeError(f"Resume on the checkpoint's {self.ranks} ranks, not on {ranks}: {obstacle}.")
        return True


def _convert_to_universal(checkpoint: Path, target: Path) -> None:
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


class _MendUniversalLoad(TrainerCallback):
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
