"""What makes two commands the same run. It is kept in the output folder's run.json."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from sp_train.data import DataOptions
from sp_train.finetune.fields import AFFECTS_WEIGHTS
from sp_train.finetune.recipe import TRAINING_FIELDS, Recipe

MODEL_CONTENTS = "model contents"
SHARES_PREFIXES = "shares prefixes"  # decided at the first start and then kept, since the order of samples follows it
# Fingerprints, each with what a change means. They are known only once the files are read, and older runs lack some.
_CONTENTS = {
    "data contents": "the contents of the data have changed",
    "media contents": "the contents of a media file have changed",
    "chat template": "the chat template has changed",
    MODEL_CONTENTS: "the weights or the config of the model {model} have changed",
}
# Settings, by prefix, that a checkpoint would override without a word, or that it could not be loaded under.
FIXED_BY_CHECKPOINT = (
    *("lora", "qlora", "freeze", "new_tokens"),
    *("learning_rate", "optim", "adam_", "weight_decay", "stream layout"),
)


def run_settings(recipe: Recipe, training: dict[str, Any], groups: int) -> dict[str, Any]:
    settings = {
        "model": _source(recipe.model),
        "data": [_source(name) for name in recipe.train_data],
        **dataclasses.asdict(recipe.data_options),
        **{name: getattr(recipe, name) for name in ("lora", "freeze_vision", "qlora", "dpo", "config_overrides")},
        "freeze": sorted(set(recipe.freeze)) or None,
        "learning_rates": recipe.learning_rates or None,
        **{name: value for name, value in training.items() if name in AFFECTS_WEIGHTS},
    }
    if recipe.data_options.streaming and (workers := training.get("dataloader_num_workers", 0)) > 1:
        # Each worker fills whole rounds of micro-batches from its own share of the stream, so these set the order.
        settings["stream layout"] = f"{workers} workers, rounds of {groups * training['per_device_train_batch_size']}"
    return _as_json(settings)


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """The settings that have changed, each with a phrase. One that an older run did not know had its default."""
    defaults = _as_json(dataclasses.asdict(DataOptions()))
    before, now = defaults | before, defaults | now
    changed = {}
    for name in before | now:
        may_change = name in TRAINING_FIELDS and name not in AFFECTS_WEIGHTS  # older runs noted some of these
        if before.get(name) == now.get(name) or may_change or name == SHARES_PREFIXES:
            continue
        if name not in _CONTENTS:
            changed[name] = f"{name} was {before.get(name)}, is {now.get(name)}"
        elif name in before and name in now:
            changed[name] = _CONTENTS[name].format(model=now.get("model"))
    return changed


def _source(name: str) -> str:
    path = Path(name).expanduser()
    size = f" ({path.stat().st_size} bytes)" if path.is_file() else ""
    return f"{path.resolve()}{size}" if path.exists() else name


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings, default=str))
