"""Builds throwaway copies of a transformers model, whatever transformers and DeepSpeed were told about the job."""

import logging
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import transformers.integrations.deepspeed as zero3_loading
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.logging import warning_once

from sp_train.compat.liger import without_liger
from sp_train.compat.patching import shadowed
from sp_train.compat.transformers import ATTENTION_NAMES, attention_name


def from_config(
    kind: type[PreTrainedModel], config: PreTrainedConfig, attention: str, dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """What the auto classes' `from_config` does, for any class. By default in the configuration's dtype."""
    return kind._from_config(config, attn_implementation=attention, dtype=dtype or config.dtype)


def switch_strategy(model: nn.Module, attention: str) -> None:
    """Gives the parts that have an `sp_` name another one. The public setter would pass it on to the towers."""
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig) and attention_name(config) in ATTENTION_NAMES:
            config._attn_implementation_internal = attention


@contextmanager
def ties_by_position() -> Iterator[None]:
    """Inside, of two keys that an indexer scores alike, it takes the earlier. `topk` may take either, by the shapes."""
    with ExitStack() as undo:
        for name, source in list(sys.modules.items()):
            if name.startswith("transformers") and (select := vars(source).get("select_topk_indices")):
                undo.enter_context(shadowed(source, "select_topk_indices", partial(select, deterministic=True)))
        yield


@contextmanager
def apart_from_the_job() -> Iterator[None]:
    """Models are built whole and in fp32, nothing is logged, and the random generators are put back afterwards."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())

        undo.enter_context(without_liger())
        undo.enter_context(shadowed(zero3_loading, "_hf_deepspeed_config_weak_ref", None))
        if partitioning := sys.modules.get("deepspeed.runtime.zero.partition_parameters"):
            partitioning.shutdown_init_context()
            undo.callback(partitioning.restore_init_context)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # set_float32_matmul_precision("medium") lets a CPU multiply in bf16.
        matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "ieee"

        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(warning_once.cache_clear)  # the real model's warnings are yet to be given
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield
