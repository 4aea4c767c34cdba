"""Finds the modules that mix tokens by other means than a range mask, by the functions that their forward calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sp_train.models.adapters import Adapter
from sp_train.models.context import Decoding, ShardedMask, context_among
from sp_train.models.indexed.attention import BUILD_MASK, shard_indexed_attention
from sp_train.models.mixers.delta_net import CONVOLUTION, RULE, shard_delta_net
from sp_train.models.rebinding import names_used

ShardMixer = Callable[[nn.Module], None]

MECHANISMS: dict[frozenset[str], ShardMixer] = {
    frozenset({CONVOLUTION, RULE}): shard_delta_net,
    frozenset({BUILD_MASK}): shard_indexed_attention,
}


def find_mixers(decoder: nn.Module, adapter: Adapter) -> dict[nn.Module, ShardMixer]:
    """Each mixer, with the function that shards it. An adapter's own come first."""
    found = {}
    for module in decoder.modules():
        known = (shard for names, shard in MECHANISMS.items() if names <= names_used(module))
        if shard := adapter.mixers.get(type(module).__name__) or next(known, None):
            found[module] = shard
    return found


@torch.compiler.disable
def hand_over_context(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    """A mixer is handed a padding mask, token counts or None. It needs the context, also when it is recomputed."""
    context = context_among((*args, *kwargs.values()))
    if context is None or isinstance(context.mode, Decoding):
        return None
    masks = [name for name, value in kwargs.items() if name.endswith("_mask") and not isinstance(value, ShardedMask)]
    return args, kwargs | dict.fromkeys(masks, ShardedMask(context, None))
