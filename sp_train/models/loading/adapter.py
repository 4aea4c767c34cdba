"""A saved peft adapter, and the changes to its base model for which peft's own files have no place.

Plain peft would load an adapter on the unchanged base without a word. So one that needs changes is saved in a
subfolder, and the config in its usual place holds only an explanation, which peft raises as an error.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import cached_file, find_adapter_config_file

from sp_train.compat.loading import gather_token_rows_on_any_device
from sp_train.models.loading.errors import LoadError

SUBFOLDER = "for_changed_base"
_BASE_CHANGES = "base_changes.json"
_EXPLANATION = f"This adapter needs the changes to its base model that {_BASE_CHANGES} lists. Run `sp-train merge`."


@dataclass(frozen=True)
class BaseChanges:
    """What has to be done to the base model before the adapter fits it."""

    config_overrides: list[dict[str, Any]] = field(default_factory=list)  # one for each run, in order
    vocab_size: int | None = None  # the least, for the new tokens

    def __bool__(self) -> bool:
        return bool(self.config_overrides or self.vocab_size)

    def write(self, folder: Path, base: str) -> None:
        """The adapter itself belongs in `folder / SUBFOLDER`."""
        explanation = {"peft_type": _EXPLANATION, "base_model_name_or_path": base}
        for name, content in ((_BASE_CHANGES, asdict(self)), ("adapter_config.json", explanation)):
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")


@dataclass(frozen=True)
class SavedAdapter:
    name: str  # a folder, or a name on the Hub
    subfolder: str | None  # where peft's files are, if not at the top
    config: Any  # peft's
    base_changes: BaseChanges

    @classmethod
    def find(cls, name: str) -> "SavedAdapter | None":
        """None if `name` is no adapter."""
        if find_adapter_config_file(name) is None:
            return None
        from peft import PeftConfig

        try:
            changes = BaseChanges(**json.loads(Path(cached_file(name, _BASE_CHANGES)).read_bytes()))
        except OSError:  # most adapters have none
            changes = BaseChanges()
        is_moved = changes and find_adapter_config_file(name, subfolder=SUBFOLDER)  # older ones are not
        subfolder = SUBFOLDER if is_moved else None
        return cls(name, subfolder, PeftConfig.from_pretrained(name, subfolder=subfolder), changes)

    def refuse_other(self, lora: dict[str, Any] | None) -> None:
        """A recipe's `lora` may repeat what the adapter is, but cannot change it."""
        for key, value in (lora or {}).items():
            own = getattr(self.config, key, None)
            if own != (set(value) if isinstance(own, set) and isinstance(value, list) else value):
                raise LoadError(
                    f"The adapter {self.name} has {key}={own}, and cannot go on with {value}. Pass --no-lora to train "
                    "it as it is, or run `sp-train merge` and start a new adapter on the result."
                )

    def attach(self, model: PreTrainedModel, trainable: bool) -> Any:
        from peft import PeftModel

        gather_token_rows_on_any_device()
        try:
            return PeftModel.from_pretrained(
                model, self.name, is_trainable=trainable, torch_device="cpu", subfolder=self.subfolder
            )
        except (OSError, ValueError, RuntimeError) as error:
            reason = "\n".join(str(error).splitlines()[:2])
            raise LoadError(f"The adapter {self.name} does not load on {model.name_or_path}: {reason}") from error
