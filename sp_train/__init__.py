"""Sequence parallelism: a group of ranks behaves like one big device, exactly, or says why it can't."""

from typing import Any

from sp_train import ops
from sp_train.api import data_parallel_group, group_sampler, parallelize, replicate_mixer, token_entropy, token_logprobs
from sp_train.errors import BatchMismatchError, SequenceParallelError, UnsupportedModelError
from sp_train.models.adapters import Adapter, register_adapter
from sp_train.operator.function import attention
from sp_train.operator.regions import Gather, Split, apply_plan
from sp_train.runtime import disable, enable

__all__ = [
    "Adapter",
    "BatchMismatchError",
    "Gather",
    "SequenceParallelError",
    "Split",
    "UnsupportedModelError",
    "apply_plan",
    "attention",
    "data_parallel_group",
    "disable",
    "enable",
    "group_sampler",
    "ops",
    "parallelize",
    "read_data",
    "register_adapter",
    "replicate_mixer",
    "token_entropy",
    "token_logprobs",
]


def read_data(source: Any, processor: Any, **options: Any) -> Any:
    """Reads a data set as `sp-train finetune` does, for a Trainer of your own. docs/api.md has the arguments."""
    from sp_train.trainers import collator  # it needs the extra `all`

    return collator.read_data(source, processor, **options)
