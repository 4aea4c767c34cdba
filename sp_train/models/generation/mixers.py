"""Mixers and indexers are sharded in the prefill only. Then the cache gets their states, and their code decodes."""

from typing import Any, cast

import torch
from torch import Tensor
from transformers import Cache

from sp_train.comm.collectives import all_gather, gather_integers
from sp_train.comm.groups import Group
from sp_train.errors import UnsupportedModelError
from sp_train.models.indexed.indexer import IndexerState
from sp_train.models.mixers.layer import MixerState
from sp_train.models.sharding import Sharding


def hand_over_states(sharding: Sharding, carried: dict[Any, object], cache: Cache) -> None:
    """Fills the cache for all rows of the batch, on every rank."""
    mixers = {module: state for module, state in carried.items() if isinstance(state, MixerState)}
    if stateless := [module for module in sharding.mixers if module not in carried]:
        raise UnsupportedModelError(
            f"{type(stateless[0]).__name__} leaves no state that decoding could go on from. Generate with "
            "use_cache=False, or load the model with another attention name."
        )
    if sum(cache.is_linear) > len(mixers):
        raise UnsupportedModelError(
            "The model caches states that no sharded layer accounts for. Generate with use_cache=False, or load the "
            "model with another attention name."
        )
    for module, state in carried.items():
        if isinstance(state, MixerState):
            _hand_over_mixer(state, cast(int, module.layer_idx), cache, sharding.group)
        elif isinstance(state, IndexerState):
            keys, tails = state.for_cache()
            cache.update_compressed_states(keys, module.layer_idx, None, 0, tail=tails)


def _hand_over_mixer(state: MixerState, layer: int, cache: Cache, group: Group) -> None:
    for index, make_inputs in state.convolutions.items():
        inputs = make_inputs()
        cache.update_conv_state(inputs, layer, state_idx=index, conv_kernel_size=inputs.shape[-1])
    if state.recurrence:
        whole = _all_heads(torch.stack([state.recurrence[end] for end in state.ends]), state.head_parts, group)
        cache.update_recurrent_state((whole.mT if state.values_first else whole).contiguous(), layer)


def _all_heads(own: Tensor, head_parts: int, group: Group) -> Tensor:
    """From `[batch, this rank's heads, key dim, a part of the value dim]` to `[batch, heads, key dim, value dim]`."""
    counts = [count for (count,) in gather_integers([own.shape[1]], group)]
    parts = all_gather(own.transpose(0, 1), counts, group).unflatten(0, (-1, head_parts))
    return parts.permute(2, 0, 3, 1, 4).flatten(3)
