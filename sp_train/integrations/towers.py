"""What sp_train changes in transformers' vision towers, and the private names of theirs that it relies on."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

from torch import nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from sp_train.integrations.patching import on_undo

# Under a name with "flash" in it, the towers of Qwen and GLM hand over all their windows and frames in one call.
_VARLEN = "sp_train_tower_flash"


def use_varlen_attention(tower: nn.Module, attention: Callable[..., Any]) -> None:
    """Has a tower's layers call `attention` in place of a loop over `sdpa`. Another choice of the user's is kept."""
    if _VARLEN not in AttentionInterface():
        AttentionInterface.register(_VARLEN, attention)
        on_undo(partial(AttentionInterface._global_mapping.pop, _VARLEN, None))
    for layer in tower.modules():
        if type(layer).__name__.endswith("VisionAttention") and layer.config._attn_implementation == "sdpa":
            on_undo(partial(_restore_config, weakref.ref(layer), layer.config))
            layer.config = copy(layer.config)  # the model's own is saved and validated
            layer.config._attn_implementation_internal = _VARLEN


def _restore_config(reference: weakref.ref[nn.Module], config: PreTrainedConfig) -> None:
    if (layer := reference()) is not None:
        layer.config = config


def checkpoints_reentrantly(layer: nn.Module) -> bool:
    """Of a layer with checkpointing on. Unless it is told otherwise, torch's checkpoint is reentrant."""
    return getattr(layer._gradient_checkpointing_func, "keywords", {}).get("use_reentrant", True)


def input_embeddings_in(module: nn.Module) -> Iterator[nn.Module]:
    """Those that `enable_input_require_grads` hooks."""
    for part in module.modules():
        if isinstance(part, PreTrainedModel):
            with suppress(NotImplementedError):
                if isinstance(embedding := part.get_input_embeddings(), nn.Module):
                    yield embedding
