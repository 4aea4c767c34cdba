"""Switches sp_train on and off for this process."""

import importlib.util
import os
import sys
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch.distributed as dist

from sp_train.comm.agreement import disagreement
from sp_train.comm.groups import Group, build_group, set_current_group
from sp_train.comm.launch import join
from sp_train.errors import SequenceParallelError
from sp_train.integrations.deepspeed import check_engine_config
from sp_train.settings import SECTION, Config, Settings, parse_settings, read_config, set_current_settings

_undo = ExitStack()


def enable(config: Config | None = None, *, size: int | None = None, **options: Any) -> None:
    """Builds the groups, registers the `sp_` attention names, and adapts the Trainer to models that use them.

    Call it on every rank, before loading the model. `config` is a DeepSpeed JSON path or dict, whose `"sp_train"`
    section the keywords override. Calling it again replaces the settings for models parallelized from then on.
    """
    overrides = options if size is None else {**options, "size": size}
    engine_config: dict[str, Any] = {}
    settings, mistake = Settings(), None
    try:
        engine_config = read_config(config)
        settings = parse_settings(engine_config, overrides)
    except SequenceParallelError as error:  # perhaps on this rank alone: a node may lack the file
        mistake = str(error)
    join(settings.timeout)

    assert dist.group.WORLD is not None
    world = Group.of(dist.group.WORLD)
    difference = disagreement({**asdict(settings), "mistake": mistake}, world)
    mistakes = [mistake] * world.size
    if difference:
        dist.all_gather_object(mistakes, mistake)
    if any(mistakes):
        raise SequenceParallelError(next(filter(None, mistakes)))
    if difference:
        raise SequenceParallelError(f"Every rank must pass the same settings to sp_train.enable, but {difference}.")
    in_file = isinstance(config, str | os.PathLike) and "size" not in overrides
    group_size = settings.group_size(
        world.size, f'in the "{SECTION}" section of {config}' if in_file else "in enable()"
    )

    group = build_group(group_size, settings.timeout)
    check_engine_config(engine_config, group)

    disable()
    set_current_group(group)
    set_current_settings(settings)
    if importlib.util.find_spec("transformers"):
        from sp_train.integrations.transformers import install

        install(_undo)
        patch_deepspeed(expected=bool(engine_config.keys() - {SECTION}))


def patch_deepspeed(expected: bool = False) -> None:
    """DeepSpeed takes seconds to import, so a job that shows no sign of using it is spared."""
    if "deepspeed" in sys.modules or (expected and importlib.util.find_spec("deepspeed")):
        from sp_train.integrations.transformers import install_deepspeed

        install_deepspeed(_undo)


def disable() -> None:
    """Undoes `enable`. The process group stays up."""
    _undo.close()
    set_current_group(None)
    set_current_settings(Settings())
