"""Recurrent layers are sharded in the prefill only. Their states then go to the cache, and their own code decodes."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn

from sp_train.comm.collectives import all_gather, gather_integers
from sp_train.comm.groups import Group
from sp_train.errors import UnsupportedModelError
from sp_train.models.context import Decoding, active_context
from sp_train.models.generation.cache import ShardedCache
from sp_train.models.mixers.layer import MixerState
from sp_train.models.sharding import Sharding


def run_mixer(module: nn.Module, sharded: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (context := active_context()) and isinstance(context.mode, Decoding):
        return type(module).forward(module, *args, **kwargs)

    def uncached(value: Any) -> Any:
        return None if isinstance(value, ShardedCache) else value

    return sharded(*map(uncached, args), **{name: uncached(value) for name, value in kwargs.items()})


def hand_over_states(sharding: Sharding, states: dict[nn.Module, object], cache: ShardedCache) -> None:
    mixers, rows = sharding.mixers, cache.state.prompt_rows
    if sum(cache.is_linear) > len(mixers):
        raise UnsupportedModelError(
            "The model caches states that no sharded layer accounts for. Generate with use_cache=False, or load the "
            "model with another attention name."
        )
    for module in mixers:
        state = states.get(module)
        if not isinstance(state, MixerState) or state.convolution is None:
            raise UnsupportedModelError(
                f"{type(module).__name__} leaves no state that decoding could go on from. Generate with "
                "use_cache=False, or load the model with another attention name."
            )
        layer = cast(int, module.layer_idx)
        # The model keeps one more input than the next token reads.
        inputs = nn.functional.pad(state.convolution[rows].mT, (1, 0))
        cache.update_conv_state(inputs, layer, state_idx=state.convolution_index, conv_kernel_size=inputs.shape[2])
        if state.recurrence is not None:
            whole = _all_heads(state.recurrence[rows], state.head_parts, sharding.group)
            cache.update_recurrent_state((whole.mT if state.values_first else whole).contiguous(), layer)


def _all_heads(own: Tensor, head_parts: int, group: Group) -> Tensor:
    """From `[batch, this rank's heads, key dim, a part of the value dim]` to `[batch, heads, key dim, value dim]`."""
    counts = [count for (count,) in gather_integers([own.shape[1]], group)]
    parts = all_gather(own.transpose(0, 1), counts, group).unflatten(0, (-1, head_parts))
    return parts.permute(2, 0, 3, 1, 4).flatten(3)
