"""Finds the modules that mix tokens by other means than a range mask, by the functions that their forward calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from sp_train.compat.layers import NGRAM_CONVOLUTION
from sp_train.models.adapters import Adapter
from sp_train.models.context import Decoding, ShardedMask, context_among
from sp_train.models.hooks.rebinding import functions_called, names_used
from sp_train.models.indexed.attention import BUILD_MASK, shard_indexed_attention
from sp_train.models.mixers.delta_rule import GATED_DELTA_RULE, KIMI_DELTA_RULE, shard_delta_rule
from sp_train.models.mixers.layer import CONVOLUTION, shard_mixer
from sp_train.models.mixers.mamba2 import SCAN, shard_mamba2
from sp_train.models.mixers.ngrams import NGRAM_EMBEDDING, shard_ngrams

ShardMixer = Callable[[nn.Module], None]

MECHANISMS: dict[frozenset[str], ShardMixer] = {
    frozenset({CONVOLUTION, GATED_DELTA_RULE}): partial(shard_delta_rule, GATED_DELTA_RULE),
    frozenset({CONVOLUTION, KIMI_DELTA_RULE}): partial(shard_delta_rule, KIMI_DELTA_RULE),
    frozenset({CONVOLUTION, SCAN}): shard_mamba2,
    frozenset({NGRAM_EMBEDDING, NGRAM_CONVOLUTION}): shard_ngrams,
    frozenset({BUILD_MASK}): shard_indexed_attention,
}


def find_mixers(decoder: nn.Module, adapter: Adapter) -> dict[nn.Module, ShardMixer]:
    """Each mixer, with the function that shards it. An adapter's own come first."""
    found = {}
    for module in decoder.modules():
        if shard := adapter.mixers.get(type(module).__name__) or _mechanism(module):
            found[module] = shard
    return found


def _mechanism(module: nn.Module) -> ShardMixer | None:
    used = names_used(module)
    for names, shard in MECHANISMS.items():
        if names <= used:
            return shard
    # Any other function, or a weight outside the submodules, may belong to a scan that we do not shard.
    if CONVOLUTION in used and functions_called(module) <= {CONVOLUTION, "apply_mask_to_padding_states"}:
        return None if list(module.parameters(recurse=False)) else shard_mixer
    return None


@torch.compiler.disable
def hand_over_context(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    """Puts the context in place of the padding mask that a mixer would get, so that its recomputation has it too."""
    context = context_among((*args, *kwargs.values()))
    if context is None or isinstance(context.mode, Decoding):
        return None
    masks = [name for name, value in kwargs.items() if name.endswith("_mask") and not isinstance(value, ShardedMask)]
    return args, kwargs | dict.fromkeys(masks, ShardedMask(context, None))
