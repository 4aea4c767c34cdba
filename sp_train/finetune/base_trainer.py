"""The private names of transformers, DeepSpeed and peft that `sp-train finetune` needs, under public ones."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Sampler
from transformers import Trainer

from sp_train.compat.patching import shadowed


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
