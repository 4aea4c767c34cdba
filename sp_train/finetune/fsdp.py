"""What `sp-train finetune` needs of the Trainer when transformers has divided the experts, and FSDP2 is the engine.

The stock Trainer trains such a model, but neither resumes it nor skips a step whose gradients are not finite.
"""

import math
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, TrainingArguments

from sp_train.compat.patching import shadowed
from sp_train.finetune.base_trainer import ExtensibleTrainer
from sp_train.finetune.engine import set_timeout
from sp_train.settings import current_settings

# In a checkpoint: the weights in fp32 and the optimizer's states, which any layout can read, and all that is small.
SHARDS, SCHEDULE = "fsdp", "schedule.pt"


class FsdpTrainer(ExtensibleTrainer):
    def __init__(self, args: TrainingArguments, **kwargs: Any) -> None:
        # Or each rank would hold whole gradients, in fp32, until a step's last micro-batch.
        accumulation = args.accelerator_config.gradient_accumulation_kwargs or {}
        args.accelerator_config.gradient_accumulation_kwargs = accumulation | {"sync_each_batch": True}
        with shadowed(args, "save_only_model", True):  # or it refuses to write checkpoints
            super().__init__(args=args, **kwargs)
        self.accelerator.native_amp = False  # FSDP hands the layers weights in bf16, as ZeRO does
        self._skipped, self._norm = 0, math.nan
        for mesh in {weight.device_mesh for weight in self.model.parameters()}:
            for group in mesh.get_all_groups():
                set_timeout(group, current_settings().timeout)

    @property
    def skipped_steps(self) -> int:
        return self._skipped

    def end_step(self) -> bool:
        self._norm = float(self._mixed_mesh_grad_norm(self.model, self.args.max_grad_norm or math.inf))
        applied = math.isfinite(self._norm)
        if not applied:
            self.model.zero_grad()  # an optimizer passes over weights with no gradient
            self._skipped += 1
        self.optimizer._is_overflow = not applied  # the schedule then waits
        return applied

    def _clip_grad_norm(self, model: nn.Module) -> float:
        return self._norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> float:
        return self._norm

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        """In the dtype that the layers compute in. A device holds one whole weight at a time."""
        dtype, weights = torch.bfloat16 if self.args.bf16 else torch.float32, {}
        for name, tensor in self._shards().items():
            whole = cast(DTensor, tensor.to(dtype)).full_tensor() if isinstance(tensor, DTensor) else tensor
            if self.args.should_save:
                weights[name] = whole.cpu()
        if not self.args.should_save:
            return
        config = self.model.config
        with shadowed(config, "distributed_config", None):  # or it would gather them again, in fp32
            self.write_weights(output_dir, weights)
            for part in (config, *vars(config).values()):
                if isinstance(part, PreTrainedConfig):
                    part.dtype = dtype
            config.save_pretrained(output_dir)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        shards, kept = self._shards(), self.optimizer.state
        states = {name: kept[weight] for name, weight in self.model.named_parameters() if weight in kept}
        dcp.save({"model": shards, "optimizer": states}, checkpoint_id=Path(output_dir, SHARDS))
        if self.args.should_save:
            small = {"scheduler": self.lr_scheduler.state_dict(), "skipped_steps": self._skipped}
            small["rates"] = [group["lr"] for group in self.optimizer.param_groups]
            torch.save(small, Path(output_dir, SCHEDULE))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        dcp.load({"model": self._shards()}, checkpoint_id=Path(resume_from_checkpoint, SHARDS))

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The checkpoint says which states there are: a weight that has had no gradient yet has none."""
        if checkpoint is None:
            return
        reader, named = dcp.FileSystemReader(Path(checkpoint, SHARDS)), dict(self.model.named_parameters())
        states: dict[str, dict[str, Tensor]] = {}
        for path, saved in reader.read_metadata().state_dict_metadata.items():
            if path.startswith("optimizer.") and isinstance(saved, dcp.TensorStorageMetadata):
                name, _, key = path.removeprefix("optimizer.").rpartition(".")
                states.setdefault(name, {})[key] = torch.empty_like(named[name]) if saved.size else torch.empty(())
        dcp.load({"optimizer": states}, storage_reader=reader)

        small, packed = torch.load(Path(checkpoint, SCHEDULE), weights_only=True), self.optimizer.state_dict()
        names = {weight: name for name, weight in named.items()}
        in_order = [names[weight] for group in self.optimizer.param_groups for weight in group["params"]]
        packed["state"] = {index: states[name] for index, name in enumerate(in_order) if name in states}
        for group, rate in zip(packed["param_groups"], small["rates"], strict=True):
            group["lr"] = rate
        self.optimizer.load_state_dict(packed)
        self.lr_scheduler.load_state_dict(small["scheduler"])
        self._skipped = small["skipped_steps"]

    def _shards(self) -> dict[str, Tensor]:
        for module in self.model.modules():
            if isinstance(module, FSDPModule):  # an evaluation leaves some weights whole
                module.reshard()
        return self.model.state_dict()
