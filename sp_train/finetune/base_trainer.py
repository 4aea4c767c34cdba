"""The private names of transformers, DeepSpeed and peft that `sp-train finetune` needs, under public ones."""

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import torch.distributed.distributed_c10d as c10d
from torch import Tensor, nn
from torch.utils.data import Sampler
from transformers import Trainer
from transformers.core_model_loading import Transpose

from sp_train.comm.device import backend_name
from sp_train.compat.patching import patch, shadowed
from sp_train.compat.zero import whole_shape


def start_deepspeed(timeout: float) -> None:
    """Hands DeepSpeed the process group that is already up."""
    # On CPUs this operator would be compiled first, for over a minute, and it assumes that there is one node.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(backend_name())
    # The engine talks over its own copy of the world, which starts with torch's default timeout, not ours.
    set_timeout(deepspeed.utils.groups._clone_world_group(), timeout)


def set_timeout(group: c10d.ProcessGroup, seconds: float) -> None:
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(timedelta(seconds=seconds), group)


def gather_token_rows_on_any_device() -> None:
    """Under ZeRO-3, peft reads the embedding's rows for `trainable_token_indices` in a way that needs CUDA."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    def collect(original: Callable[..., Tensor], layer: nn.Module, weight: Tensor, rows: Any, width: int) -> Tensor:
        with deepspeed.zero.GatheredParameters([weight]):
            return weight[rows].clone()

    patch(TrainableTokensLayer, "_collect_token_weights", collect)


def transpose_shards_only_if_need_be() -> None:
    """Qwen3-VL-MoE's experts are stored either way round. transformers tells which by a shape that sharding changes."""
    patch(Transpose, "convert", _transposed)


def _transposed(original: Callable[..., Any], op: Transpose, given: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    converted = original(op, given, *args, **kwargs)
    if op.check_dims:
        wanted = whole_shape(kwargs["model"].get_parameter(kwargs["full_layer_name"]))
        (stored,) = (value[0] if isinstance(value, list) else value for value in given.values())
        if all(stored.shape[dim] == wanted[dim] for dim in (op.dim0, op.dim1)):
            return dict.fromkeys(converted, stored)
    return converted


class ExtensibleTrainer(Trainer):
    """A Trainer whose subclass sets the order of the samples, saves the checkpoints, and counts the tokens seen."""

    train_sampler: Sampler | None
    eval_sampler: Sampler | None

    @property
    def skipped_steps(self) -> int:
        return self.deepspeed.skipped_steps

    def end_step(self) -> bool:
        """Called after a step's last backward. Returns whether the optimizer applies the step."""
        return self.deepspeed.was_step_applied()

    def save_checkpoint(self) -> None:
        """Called when a checkpoint is due."""
        raise NotImplementedError

    def write_checkpoint(self, parent: Path) -> None:
        """Writes the stock checkpoint to `parent/checkpoint-N`."""
        with shadowed(self, "_get_output_dir", lambda trial: str(parent)):
            super()._save_checkpoint(self.model_wrapped, trial=None)

    def write_model(self, folder: Path) -> None:
        """`save_model`, with no upload."""
        self.save_model(str(folder), _internal_call=True)

    def write_weights(self, folder: str, weights: dict[str, Tensor]) -> None:
        """Called on rank 0 with the gathered weights. Writes them, the config and the processor."""
        super()._save(folder, weights)

    def on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        return self._prepare_inputs(batch)

    def _get_train_sampler(self, train_dataset: Any = None) -> Sampler | None:
        return self.train_sampler

    def _get_eval_sampler(self, eval_dataset: Any) -> Sampler | None:
        return self.eval_sampler

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.save_checkpoint()

    def _save(self, output_dir: str, state_dict: dict[str, Tensor]) -> None:
        if self.args.should_save:
            self.write_weights(output_dir, state_dict)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """The stock count includes dummy samples, and the micro-batches of a step that was given up."""
