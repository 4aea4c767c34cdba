"""A decoder layer's forward, under its policy: checkpointed or not, offloaded or not, by tiles or whole."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from sp_train.compat.layers import checkpoint_of, without_checkpoint
from sp_train.compat.patching import intercept, shadowed
from sp_train.compat.zero import is_zero3_leaf
from sp_train.memory.offload import HostStore
from sp_train.memory.policy import LayerPolicy, layer_policies
from sp_train.memory.tiles import holding_gradients
from sp_train.models.context import ForwardContext, KeepingMask, ShardedMask, Training, context_among, map_arguments
from sp_train.models.hooks.tiled_layer import run_by_tiles
from sp_train.models.hooks.tiling import may_tile_layers, tokens_in_a_tile
from sp_train.models.parts import is_checkpointed
from sp_train.models.sharding import Sharding, argument_names


@dataclass(frozen=True)
class _Layer:
    policy: LayerPolicy
    mixers: list[nn.Module]
    names: list[str]  # of its forward's arguments


def wrap_layers(sharding: Sharding) -> None:
    layers, mixers = sharding.parts.layers, set(sharding.mixers)
    kinds = getattr(sharding.parts.decoder.config, "layer_types", None) or ()
    kinds = kinds[: len(layers)] if len(kinds) >= len(layers) else ["full_attention"] * len(layers)
    for layer, policy in reversed(list(zip(layers, layer_policies(sharding.settings, kinds), strict=True))):
        own_mixers = [part for part in layer.modules() if part in mixers]
        names = argument_names(type(layer))
        intercept(layer, partial(_forward, _Layer(policy, own_mixers, names)))  # a repeated layer keeps its first


@partial(torch.compiler.disable, recursive=False)
def _forward(wrapped: _Layer, layer: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    policy, context = wrapped.policy, context_among((*args, *kwargs.values()))
    if context is None or not isinstance(context.mode, Training):
        return own(*args, **kwargs)
    if not policy.recompute:
        with shadowed(layer, "gradient_checkpointing", False):
            return own(*args, **kwargs)

    tileable = may_tile_layers(context.sharding) and is_zero3_leaf(layer) and wrapped.names
    if not (is_checkpointed(layer) and torch.is_grad_enabled()):
        return _run(context, wrapped, layer, own, None, *args, **kwargs) if tileable else own(*args, **kwargs)

    host = context.host_stores.next(prefetch_on_read=not context.tiled) if policy.offload else None
    if policy.keep_attention:
        args, kwargs = map_arguments(lambda x: KeepingMask(x, host) if isinstance(x, ShardedMask) else x, args, kwargs)
    with host.saving() if host else nullcontext():
        if tileable:
            output = checkpoint_of(layer)(partial(_run, context, wrapped, layer, own, host, **kwargs), *args)
        else:
            output = own(*args, **kwargs)
    if host:
        host.settle()
    return output


@partial(torch.compiler.disable, recursive=False)
def _run(
    context: ForwardContext,
    wrapped: _Layer,
    layer: nn.Module,
    own: Callable[..., Any],
    host: HostStore | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The inside of the layer's checkpoint, if it has one."""
    arguments = dict(zip(wrapped.names, args, strict=False), **kwargs)
    states, forward = arguments.pop(wrapped.names[0]), partial(_directly, layer, own)
    if torch.is_grad_enabled():  # another rank may need tiles where this one does not
        states = _holding_gradients(states, layer.parameters())
    if not (context.tiled and context.sharding.may_tile(layer)):
        return forward(states, **arguments)
    tokens = tokens_in_a_tile(context.sharding, states.shape[1], states.device)
    if states.shape[1] <= tokens and not context.expert_tiles:  # with divided experts, all ranks go the same way
        return forward(states, **arguments)
    return run_by_tiles(context, layer, forward, states, arguments, tokens, wrapped.mixers, host)


_holding_gradients = torch.compiler.disable(holding_gradients)


@partial(torch.compiler.disable, recursive=False)
def _directly(layer: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with without_checkpoint(layer):
        return own(*args, **kwargs)
