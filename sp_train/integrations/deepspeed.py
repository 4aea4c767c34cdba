"""What a DeepSpeed configuration means when `size` ranks share each batch. The engine is never told of the groups."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from sp_train.comm.groups import Group, current_group
from sp_train.errors import SequenceParallelError
from sp_train.integrations.patching import patch
from sp_train.settings import SECTION, read_config

TOTAL, MICRO, ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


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
    if not isinstance(total, int):
        return
    known = {name: value for name, value in ((MICRO, micro), (ACCUMULATION, accumulation)) if isinstance(value, int)}
    unit = group.count * known.get(MICRO, 1) * known.get(ACCUMULATION, 1)
    if total == unit or (len(known) < 2 and total > 0 and unit > 0 and total % unit == 0):
        return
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


def install(expected: bool = False) -> None:
    """DeepSpeed takes seconds to import, so a job that shows no sign of using it is spared."""
    if "deepspeed" in sys.modules or (expected and importlib.util.find_spec("deepspeed")):
        patch(importlib.import_module("deepspeed"), "initialize", _deepspeed_initialize)


def _deepspeed_initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from deepspeed.utils import set_z3_leaf_module

    from sp_train.models.layers import tiled_modules
    from sp_train.models.sharding import sharding_of

    call = inspect.signature(original).bind(*args, **kwargs).arguments
    model, namespace = call.get("model"), call.get("args")
    config = call.get("config") or call.get("config_params") or getattr(namespace, "deepspeed_config", None)
    sharding = None if model is None else sharding_of(model)
    from_transformers = model is not None and any(hasattr(module, "config") for module in model.modules())
    # A model that is not from transformers may use the operator. Only the JSON's section can say so.
    if config is None or not (sharding or (not from_transformers and SECTION in read_config(config))):
        return original(*args, **kwargs)

    for name in ("mpu", "mesh_param", "training_data"):
        if call.get(name) is not None:
            raise SequenceParallelError(
                f"Leave {name} out of deepspeed.initialize: the engine must treat all ranks alike, and data must be "
                "sharded over groups, with sp_train.group_sampler."
            )
    for module in tiled_modules(sharding) if sharding else ():
        set_z3_leaf_module(module, True)
    if getattr(namespace, "deepspeed_config", None):
        call["args"] = type(namespace)(**vars(namespace) | {"deepspeed_config": None})
    return original(
        **call | {"config": for_engine(read_config(config), sharding.group if sharding else current_group())}
    )
