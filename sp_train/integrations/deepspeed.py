"""What a DeepSpeed configuration means when `size` ranks share each batch. The engine is never told of the groups."""

import os
from collections.abc import Mapping
from typing import Any

from sp_train.comm.groups import Group
from sp_train.errors import SequenceParallelError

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
