"""Switches sp_train on and off for this process."""

import importlib.util
import os
from dataclasses import asdict
from functools import partial
from typing import Any

import torch.distributed as dist

from sp_train.comm.failures import on_every_rank
from sp_train.comm.groups import build_group, set_current_group
from sp_train.comm.launch import join
from sp_train.compat import versions
from sp_train.compat.imports import when_imported
from sp_train.compat.patching import undo_patches
from sp_train.errors import SequenceParallelError
from sp_train.hangs.watchdog import watch_for_hangs
from sp_train.settings import SECTION, Config, Settings, parse_settings, read_config, set_current_settings
from sp_train.trainers import deepspeed


def enable(config: Config | None = None, *, size: int | None = None, **options: Any) -> None:
    """Builds the groups, registers the `sp_` attention names, and adapts the Trainer to models that use them.

    Call it on every rank, before loading the model. Calling it again replaces the settings for models that are
    parallelized from then on.

    Args:
        config: A DeepSpeed JSON's path or a dict, whose `"sp_train"` section holds the settings.
        size: The ranks that share each batch. By default, all of the job's.
        options: Any other setting of docs/settings.md. Like `size`, it overrides the section.
    """
    overrides = options if size is None else {**options, "size": size}
    join(_timeout(config, overrides))
    everyones = on_every_rank(partial(_read_settings, config, overrides))
    for rank, theirs in enumerate(everyones):
        if names := [name for name, value in theirs.items() if value != everyones[0][name]]:
            raise SequenceParallelError(
                f"Every rank must pass the same settings to sp_train.enable, but ranks 0 and {rank} differ in "
                f"{', '.join(names)}."
            )
    engine_config, settings = read_config(config), Settings(**everyones[0])
    in_file = isinstance(config, str | os.PathLike) and "size" not in overrides
    group_size = settings.group_size(
        dist.get_world_size(), f'in the "{SECTION}" section of {config}' if in_file else "in enable()"
    )

    group = build_group(group_size, settings.timeout)
    deepspeed.check_engine_config(engine_config, group)

    disable()
    set_current_group(group)
    set_current_settings(settings)
    watch_for_hangs(settings.timeout)
    versions.install()
    when_imported("deepspeed", lambda _: _require_releases("deepspeed"))
    deepspeed.install()
    if importlib.util.find_spec("transformers"):
        _patch_transformers()


def _read_settings(config: Config | None, overrides: dict[str, Any]) -> dict[str, Any]:
    """This may fail on some ranks alone, since a node may lack the file, or have other releases installed."""
    _require_releases("torch", "transformers", "accelerate")
    return asdict(parse_settings(read_config(config), overrides))


def _require_releases(*libraries: str) -> None:
    if problem := versions.too_old(libraries):
        raise SequenceParallelError(problem)


def _timeout(config: Config | None, overrides: dict[str, Any]) -> float:
    try:
        return parse_settings(read_config(config), overrides).timeout
    except SequenceParallelError:  # raised on every rank, once they have joined
        return Settings().timeout


def _patch_transformers() -> None:
    """These modules import transformers, which the core does without."""
    from sp_train.compat.transformers import register_attention
    from sp_train.models.hooks.attention import sharded_attention
    from sp_train.models.hooks.masks import sharded_mask
    from sp_train.trainers import peft

    register_attention(sharded_attention, sharded_mask)
    peft.install()
    if importlib.util.find_spec("accelerate"):
        from sp_train.trainers import trainer, trl

        trainer.install()
        trl.install()


def disable() -> None:
    """Undoes `enable`. The process group stays up."""
    undo_patches()
    set_current_group(None)
    set_current_settings(Settings())
