"""What makes two commands the same run. It is kept in the output folder's run.json."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from sp_train.data import DataOptions
from sp_train.finetune.recipe import Recipe

CONTENTS = "data contents"  # the data's fingerprint, which is known only once the data has been read
# Settings, by prefix, that a checkpoint would override without a word, or that it could not be loaded under.
BOUND = (
    *("lora", "qlora", "freeze_vision", "new_tokens"),
    *("learning_rate", "optim", "adam_", "weight_decay", "stream layout"),
)
# Settings that leave the weights as they are, and so may differ when a run goes on.
_FREE = (
    *("log", "eval", "save", "report_to", "run_name", "project", "trackio", "disable_tqdm", "hub_", "push_to_hub"),
    *("per_device_", "gradient_accumulation", "activation_checkpointing", "gradient_checkpointing", "torch_"),
    *("dataloader_num", "dataloader_p", "dataloader_multi", "ddp_", "include_", "use_cpu", "resume_from"),
)


def run_settings(recipe: Recipe, training: dict[str, Any], groups: int) -> dict[str, Any]:
    settings = {
        "model": _source(recipe.model),
        "data": [_source(name) for name in recipe.train_data],
        **dataclasses.asdict(recipe.data_options),
        **{name: getattr(recipe, name) for name in ("lora", "freeze_vision", "qlora", "dpo", "config_overrides")},
        **{name: value for name, value in training.items() if not name.startswith(_FREE)},
    }
    if recipe.data_options.streaming and (workers := training.get("dataloader_num_workers", 0)) > 1:
        # Each worker fills whole rounds of micro-batches from its own share of the stream, so these set the order.
        settings["stream layout"] = f"{workers} workers, rounds of {groups * training['per_device_train_batch_size']}"
    return _as_json(settings)


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """The settings that have changed, each with a phrase. One that an older run did not know had its default."""
    defaults = _as_json(dataclasses.asdict(DataOptions()))
    before, now = defaults | before, defaults | now
    names = [name for name in before | now if before.get(name) != now.get(name)]
    changed = {name: f"{name} was {before.get(name)}, is {now.get(name)}" for name in names if name != CONTENTS}
    if CONTENTS in names and CONTENTS in before and CONTENTS in now:
        changed[CONTENTS] = "the contents of the data have changed"
    return changed


def _source(name: str) -> str:
    path = Path(name).expanduser()
    size = f" ({path.stat().st_size} bytes)" if path.is_file() else ""
    return f"{path.resolve()}{size}" if path.exists() else name


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings, default=str))
