"""The Trainer for a model whose experts transformers has divided. FSDP2 is then the engine, and not DeepSpeed.

The stock Trainer trains such a model, but neither resumes it nor skips a step whose gradients are not finite.
"""

import math
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_optimizer_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, TrainingArguments

from sp_train.compat.patching import require_names, shadowed
from sp_train.finetune.engine import set_timeout
from sp_train.finetune.experts import average_adapter_gradients, in_peft_layout
from sp_train.finetune.resume import SHARDS
from sp_train.finetune.trainer import Finetuner, overrides
from sp_train.settings import current_settings

_SCHEDULE = "schedule.pt"  # in a checkpoint, beside the shards: all that is small


class FsdpFinetuner(Finetuner):
    def __init__(self, *ours: Any, args: TrainingArguments, **kwargs: Any) -> None:
        # Or each rank would hold whole gradients, in fp32, until a step's last micro-batch.
        args.accelerator_config.gradient_accumulation_kwargs = {"sync_each_batch": True}
        with shadowed(args, "save_only_model", True):  # or it refuses to write checkpoints
            super().__init__(*ours, args=args, **kwargs)
        self.accelerator.native_amp = False  # FSDP hands the layers weights in bf16, as ZeRO does
        self._skipped, self._norm = 0, math.nan
        self._trains_adapter = not isinstance(self.model, PreTrainedModel)
        for mesh in {weight.device_mesh for weight in self.model.parameters() if isinstance(weight, DTensor)}:
            for group in mesh.get_all_groups():
                set_timeout(group, current_settings().timeout)

    @property
    def skipped_steps(self) -> int:
        return self._skipped

    def is_step_applied(self) -> bool:
        """Finishes the gradients, since here the optimizer has yet to step."""
        if self._trains_adapter:
            average_adapter_gradients(self.model)
        self._norm = float(self._mixed_mesh_grad_norm(self.model, self.args.max_grad_norm or math.inf))
        is_skipped = not math.isfinite(self._norm)
        if is_skipped:
            self.model.zero_grad()  # an optimizer passes over weights with no gradient
            self._skipped += 1
        require_names(self.optimizer, "_is_overflow")
        self.optimizer._is_overflow = is_skipped  # the schedule then waits
        return not is_skipped

    @overrides
    def _sync_replicated_trainable_parameters(self, model: nn.Module) -> None:
        """Its hooks miss a weight that the last micro-batch does not use. Ranks are seeded alike, so start alike."""

    @overrides
    def _clip_grad_norm(self, model: nn.Module) -> float:
        return self._norm

    @overrides
    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> float:
        return self._norm

    @overrides
    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        """A model is saved in the dtype that its layers compute in. A device holds one whole weight at a time."""
        dtype, weights = torch.bfloat16 if self.args.bf16 and not self._trains_adapter else torch.float32, {}
        for name, tensor in self._shards().items():
            whole = cast(DTensor, tensor.to(dtype)).full_tensor() if isinstance(tensor, DTensor) else tensor
            if self.args.should_save:
                weights[name] = in_peft_layout(name, whole).cpu()
        self._save(output_dir, weights)

    @overrides
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        dcp.save({"model": self._shards(), "optimizer": self._states()}, checkpoint_id=Path(output_dir, SHARDS))
        if self.args.should_save:
            small = {"scheduler": self.lr_scheduler.state_dict(), "skipped_steps": self._skipped}
            small["rates"] = [group["lr"] for group in self.optimizer.param_groups]
            torch.save(small, Path(output_dir, _SCHEDULE))

    @overrides
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        dcp.load({"model": self._shards()}, checkpoint_id=Path(resume_from_checkpoint, SHARDS))

    @overrides
    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    @overrides
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        get_optimizer_state_dict(self.model, self.optimizer.optimizer)  # gives every weight a state to load into
        reader = dcp.FileSystemReader(Path(checkpoint, SHARDS))
        saved = {path.rpartition(".")[0] for path in reader.read_metadata().state_dict_metadata}
        for name, weight in self.model.named_parameters():
            if f"optimizer.{name}" not in saved:  # it has had no gradient yet
                self.optimizer.state.pop(weight, None)
        dcp.load({"optimizer": self._states()}, storage_reader=reader)

        small = torch.load(Path(checkpoint, _SCHEDULE), weights_only=True)
        for group, rate in zip(self.optimizer.param_groups, small["rates"], strict=True):
            group["lr"] = rate
        self.lr_scheduler.load_state_dict(small["scheduler"])
        self._skipped = small["skipped_steps"]

    def _shards(self) -> dict[str, Any]:
        """This rank's share of the weights. Those of an adapter's base are left out."""
        for module in self.model.modules():
            if isinstance(module, FSDPModule):  # an evaluation leaves some weights whole
                module.reshard()
        shards = get_model_state_dict(self.model, options=StateDictOptions(ignore_frozen_params=self._trains_adapter))
        return {name: shard for name, shard in shards.items() if ".lora_" in name or not self._trains_adapter}

    def _states(self) -> dict[str, dict[str, Tensor]]:
        states = self.optimizer.state
        return {name: states[weight] for name, weight in self.model.named_parameters() if weight in states}
