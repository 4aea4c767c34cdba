"""Adapters: a new one for a model, and one that an earlier run has saved."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file, find_adapter_config_file

from sp_train.finetune.base_trainer import gather_token_rows_on_any_device
from sp_train.finetune.recipe import RecipeError

_BASE_CHANGES = "base_changes.json"


@dataclass(frozen=True)
class BaseChanges:
    """What has to be done to the base model before the adapter fits it. peft's own files have no place for that."""

    config_overrides: list[dict[str, Any]] = field(default_factory=list)  # one for each run, in order
    vocab_size: int | None = None  # the least, for the new tokens

    def __bool__(self) -> bool:
        return bool(self.config_overrides or self.vocab_size)

    def write(self, folder: Path) -> None:
        (folder / _BASE_CHANGES).write_text(json.dumps(asdict(self), indent=2) + "\n")


@dataclass(frozen=True)
class SavedAdapter:
    name: str  # a folder, or a name on the Hub
    config: Any  # peft's
    base_changes: BaseChanges

    @classmethod
    def find(cls, name: str) -> "SavedAdapter | None":
        """None if `name` is no adapter."""
        if find_adapter_config_file(name) is None:
            return None
        from peft import PeftConfig

        try:
            changes = json.loads(Path(cached_file(name, _BASE_CHANGES)).read_bytes())
        except OSError:  # most adapters have none
            changes = {}
        return cls(name, PeftConfig.from_pretrained(name), BaseChanges(**changes))

    def refuse_other(self, lora: dict[str, Any] | None) -> None:
        """A recipe's `lora` may repeat what the adapter is, but cannot change it."""
        for key, value in (lora or {}).items():
            own = getattr(self.config, key, None)
            if own != (set(value) if isinstance(own, set) and isinstance(value, list) else value):
                raise RecipeError(
                    f"The adapter {self.name} has {key}={own}, and cannot go on with {value}. Pass --no-lora to train "
                    "it as it is, or run `sp-train merge` and start a new adapter on the result."
                )

    def attach(self, model: PreTrainedModel, trainable: bool) -> Any:
        from peft import PeftModel

        gather_token_rows_on_any_device()
        try:
            return PeftModel.from_pretrained(model, self.name, is_trainable=trainable, torch_device="cpu")
        except (OSError, ValueError, RuntimeError) as error:
            reason = "\n".join(str(error).splitlines()[:2])
            raise RecipeError(f"The adapter {self.name} does not load on {model.name_or_path}: {reason}") from error


def add_lora(model: PreTrainedModel, fields: dict[str, Any], new_tokens: Sequence[int] = ()) -> Any:
    """A peft model with a new adapter, which also trains the rows of `new_tokens` in the input and output layers."""
    from peft import LoraConfig, get_peft_model

    inside = decoder_linears(model)  # peft's "all-linear" would take the vision tower's too
    patterns = {re.sub(r"\b\d+\b", r"\\d+", re.escape(name)) for name in inside}
    defaults: dict[str, Any] = {"target_modules": "|".join(sorted(patterns))}
    if new_tokens and (layers := _frozen_token_layers(model, fields.get("modules_to_save") or ())):
        defaults["trainable_token_indices"] = {name: list(new_tokens) for name in layers}
    gather_token_rows_on_any_device()
    try:
        return get_peft_model(model, LoraConfig(**defaults | fields))
    except ValueError as error:
        raise RecipeError(f"LoRA does not fit {type(model).__name__}: {error}") from error


def decoder_linears(model: PreTrainedModel) -> list[str]:
    """The names of the language model's linear layers, without its output layer."""
    inside = {module for module in model.get_decoder().modules() if isinstance(module, nn.Linear | Conv1D)}
    inside.discard(model.get_output_embeddings())
    return [name for name, module in model.named_modules() if module in inside]


def _frozen_token_layers(model: PreTrainedModel, trained_whole: Sequence[str]) -> list[str]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]  # peft follows a tie by itself
    names = [name for name, module in model.named_modules() if module in layers]
    return [name for name in names if not name.endswith(tuple(trained_whole))]
