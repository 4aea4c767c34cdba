"""Sequence parallelism: a group of ranks behaves like one big device, exactly, or says why it can't."""

from sp_train.api import group_sampler, parallelize, token_entropy, token_logprobs
from sp_train.errors import BatchMismatchError, SequenceParallelError, UnsupportedModelError
from sp_train.hf.adapters import Adapter, register_adapter
from sp_train.operator.function import attention
from sp_train.runtime import disable, enable

__all__ = [
    "Adapter",
    "BatchMismatchError",
    "SequenceParallelError",
    "UnsupportedModelError",
    "attention",
    "disable",
    "enable",
    "group_sampler",
    "parallelize",
    "register_adapter",
    "token_entropy",
    "token_logprobs",
]
