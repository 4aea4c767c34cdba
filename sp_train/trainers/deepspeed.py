"""What a DeepSpeed configuration means when `size` ranks share each batch. The engine is never told of the groups.

The patches are on DeepSpeed's classes, so they hold under whatever name `deepspeed.initialize` is called.
"""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import nn

from sp_train.comm.groups import Group, current_group
from sp_train.compat.imports import when_imported
from sp_train.compat.patching import patch
from sp_train.errors import SequenceParallelError
from sp_train.settings import SECTION, Config, read_config
from sp_train.trainers.zero_config import with_fp32_gradients

TOTAL, MICRO, ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
# The engine's arguments that are refused, and what `deepspeed.initialize` calls them.
_REFUSED_ARGUMENTS = {"mpu": "mpu", "mesh_device": "mesh_param", "training_data": "training_data"}
_TRANSLATED = "_sp_train_translated"  # marks an engine that was built from a configuration in its own terms


def check_engine_config(config: Mapping[str, Any], group: Group) -> None:
    refuse_other_parallelism(
        {
            "sequence_parallel_size in the DeepSpeed JSON": config.get("sequence_parallel_size"),
            "tensor_parallel.autotp_size in the DeepSpeed JSON": config.get("tensor_parallel", {}).get("autotp_size"),
            "Accelerate's parallelism_config_sp_size": int(os.environ.get("PARALLELISM_CONFIG_SP_SIZE", 1)),
            "Accelerate's parallelism_config_cp_size": int(os.environ.get("PARALLELISM_CONFIG_CP_SIZE", 1)),
        }
    )
    check_batch_size(config.get(TOTAL), config.get(MICRO), config.get(ACCUMULATION), group)


def refuse_other_parallelism(degrees: Mapping[str, Any]) -> None:
    for setting, degree in degrees.items():
        if isinstance(degree, int) and degree > 1:
            raise SequenceParallelError(
                f"{setting} is {degree}, so the model or the sequence would be divided twice and the gradients scaled "
                "wrongly. Remove it: sp_train's size takes its place."
            )


def check_batch_size(total: Any, micro: Any, accumulation: Any, group: Group) -> None:
    """`train_batch_size` counts distinct samples. Any of the three may be "auto" or missing."""
    if _adds_up(total, micro, accumulation, group.count):
        return
    known = {name: value for name, value in ((MICRO, micro), (ACCUMULATION, accumulation)) if isinstance(value, int)}
    unit = group.count * known.get(MICRO, 1) * known.get(ACCUMULATION, 1)
    factors = "".join(f" x {name} {value}" for name, value in known.items())
    raise SequenceParallelError(
        f"{TOTAL}={total} cannot hold. It counts distinct samples, and the {group.size} ranks of a group share theirs: "
        f"{group.count} group(s){factors} is {unit}. Set it to {'' if len(known) == 2 else 'a multiple of '}{unit}, "
        "or leave it out."
    )


def for_engine(config: Mapping[str, Any], group: Group) -> dict[str, Any]:
    """The configuration in the engine's terms, where every rank's samples count."""
    check_engine_config(config, group)
    return {**config, TOTAL: config[TOTAL] * group.size} if isinstance(config.get(TOTAL), int) else dict(config)


def _adds_up(total: Any, micro: Any, accumulation: Any, devices: int) -> bool:
    if not isinstance(total, int):
        return True
    known = [factor for factor in (micro, accumulation) if isinstance(factor, int)]
    unit = devices * math.prod(known)
    return total == unit or (len(known) < 2 and total > 0 and unit > 0 and total % unit == 0)


def _suits_ranks(config: Mapping[str, Any]) -> bool:
    return _adds_up(config.get(TOTAL), config.get(MICRO), config.get(ACCUMULATION), dist.get_world_size())


def install() -> None:
    when_imported("deepspeed", _patch_deepspeed)


def _patch_deepspeed(deepspeed: ModuleType) -> None:
    patch(deepspeed, "load_ds_config", _load_config)
    patch(deepspeed.DeepSpeedConfig, "__init__", _parse_config)
    patch(deepspeed.DeepSpeedEngine, "__init__", _build_engine)
    patch(deepspeed.DeepSpeedEngine, "step", _step)


def _load_config(original: Callable[..., dict[str, Any]], config: Config) -> dict[str, Any]:
    """DeepSpeed takes neither a `Path` nor UTF-16, and `enable` is handed the same file."""
    try:
        return original(config)
    except ValueError:
        return read_config(config)


def _parse_config(
    original: Callable[..., None], parsed: Any, config: Any, mpu: Any = None, mesh_device: Any = None
) -> None:
    """`initialize` and ZeRO-3's loader parse it with no model in sight. A total that no plain run has is for groups."""
    if isinstance(config, Mapping) and mpu is None and mesh_device is None and not _suits_ranks(config):
        config = for_engine(config, current_group())
    original(parsed, config, mpu, mesh_device)


def _build_engine(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(engine, *args, **kwargs)
    model, config = call.arguments["model"], call.arguments["config"]
    refused = [name for key, name in _REFUSED_ARGUMENTS.items() if call.arguments.get(key) is not None]
    if not _shares_batches(model, config):
        if not refused and not _suits_ranks(config):
            raise SequenceParallelError(
                f"{TOTAL}={config[TOTAL]} counts groups, but {type(model).__name__} is not sequence-parallel. Load it "
                f'with an sp_ attention name or, if it uses the operator, add an "{SECTION}" section to the JSON.'
            )
        return original(engine, *args, **kwargs)

    group = _prepare_model(model) if _has_sp_attention(model) else current_group()
    config = with_fp32_gradients(for_engine(config, group))
    if refused:
        raise SequenceParallelError(
            f"Leave {refused[0]} out of deepspeed.initialize: the engine must treat all ranks alike, and data must be "
            "sharded over groups, with sp_train.group_sampler."
        )
    call.arguments.update(config=config, config_class=type(call.arguments["config_class"])(config))
    original(*call.args, **call.kwargs)
    vars(engine)[_TRANSLATED] = True


def _step(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    """Catches an engine that is older than `enable`, or than its model's attention name, before a weight changes."""
    untranslated = _TRANSLATED not in vars(engine) and TOTAL in engine.config and current_group().size > 1
    if untranslated and _shares_batches(engine.module, engine.config):
        raise SequenceParallelError(
            f"The engine was built before its model was sequence-parallel, so {TOTAL}={engine.config[TOTAL]} counts "
            "every rank's copy of a sample. Call sp_train.enable and load the model before deepspeed.initialize."
        )
    original(engine, *args, **kwargs)


def _shares_batches(model: nn.Module, config: Mapping[str, Any]) -> bool:
    """Whether the ranks of a group hand this model the same samples."""
    if any("_sp_train_diffusion" in vars(module) for module in model.modules()):
        return True
    if _is_from_transformers(model):
        return _has_sp_attention(model)
    # Any other model may use the operator. Only the JSON's section can say so.
    total_decides = TOTAL in config and not (MICRO in config and ACCUMULATION in config)
    if SECTION not in config and total_decides and current_group().size > 1:
        raise SequenceParallelError(
            f"{TOTAL} counts distinct samples, and nothing says whether the ranks of a group share those of "
            f'{type(model).__name__}. If they do, add "{SECTION}": {{}} to the DeepSpeed JSON. Or give {MICRO} and '
            f"{ACCUMULATION} in its place."
        )
    return SECTION in config


def _has_sp_attention(model: nn.Module) -> bool:
    if not _is_from_transformers(model):
        return False
    from sp_train.models.parts import find_sharded

    return find_sharded(model) is not None


def _is_from_transformers(model: nn.Module) -> bool:
    """It does not import transformers, which may be absent."""
    kinds = {type(module) for module in model.modules()}
    return any(base.__module__ == "transformers.modeling_utils" for kind in kinds for base in kind.__mro__)


def _prepare_model(model: nn.Module) -> Group:
    """Parallelizes it now, if the caller has left that for later: ZeRO-3 takes its leaves as the engine is built."""
    from deepspeed.utils import set_z3_leaf_module

    from sp_train.models.hooks.layers import tiled_modules
    from sp_train.models.sharding import sharding_of
    from sp_train.verify.admission import find_and_shard

    find_and_shard(model)
    sharding = sharding_of(model)
    assert sharding is not None
    for module in tiled_modules(sharding):
        set_z3_leaf_module(module, True)
    return sharding.group
