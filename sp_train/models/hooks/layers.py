"""Hooks on the decoder layers. They run outside each layer's checkpoint, so a checkpoint keeps only local tensors."""

import weakref
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.partition import Partition
from sp_train.compat.torch import module_hooks
from sp_train.compat.zero import require_input_grad
from sp_train.models.context import (
    Decoding,
    ForwardContext,
    LastColumns,
    LocalEmbedding,
    WholeEmbedding,
    context_among,
    map_arguments,
)
from sp_train.models.hooks.recomputation import wrap_layers
from sp_train.models.hooks.tiling import is_tiled_mlp, may_tile_layers, tile_mlps
from sp_train.models.parts import output_layer
from sp_train.models.sharding import Sharding


def hook_layers(sharding: Sharding) -> None:
    layers = sharding.parts.layers
    for layer in layers:
        if _enter not in module_hooks(layer):
            layer.register_forward_pre_hook(_enter, with_kwargs=True, prepend=True)
        if sharding.settings.tiled_mlp is not False:
            tile_mlps(sharding, layer)
    if _leave_last not in module_hooks(layers[-1]):
        layers[-1].register_forward_hook(_leave_last, with_kwargs=True)
    wrap_layers(sharding)


def tiled_modules(sharding: Sharding) -> list[nn.Module]:
    """The modules whose weights ZeRO-3 should gather all at once.

    It reduces their gradients as soon as their own backward ends, so none may share a trained weight with another.
    """
    sharding.notice_changes()
    model = sharding.parts.model
    modules = list(sharding.parts.layers) if may_tile_layers(sharding) else []
    modules += [module for module in model.modules() if is_tiled_mlp(module) or "_sp_train_replicated" in vars(module)]
    head = output_layer(model)
    if head is not None and list(head.children()):
        modules.append(head)
    everywhere = _trained_uses(model)
    return [module for module in modules if all(everywhere[key] == n for key, n in _trained_uses(module).items())]


def _trained_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False) if weight.requires_grad)


def _sharded_context(args: tuple, kwargs: dict[str, Any]) -> ForwardContext | None:
    # A checkpoint wrapper from outside transformers runs these hooks again, after the forward has ended.
    context = context_among((*args, *kwargs.values()))
    return None if context is None or isinstance(context.mode, Decoding) else context


@torch.compiler.disable
def _enter(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    if (context := _sharded_context(args, kwargs)) is None:
        return None
    if isinstance(context.embedding, WholeEmbedding):
        states = args[0] if args else kwargs.get("hidden_states")
        args, kwargs = map_arguments(partial(_localize, context.partition, context.embedding, states), args, kwargs)
    return require_input_grad(layer, args, kwargs)


@torch.compiler.disable
def _leave_last(layer: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
    context = _sharded_context(args, kwargs)
    if context is None or isinstance(context.embedding, LocalEmbedding):
        return None
    if layer is not context.sharding.parts.layers[-1]:  # it was the last, until another was appended
        return None
    if not isinstance(output, Tensor):
        return type(output)([_gather(output[0][0], context), *output[1:]])
    if output.ndim == 4 and output.shape[1:3] == (1, len(context.partition.rows)):  # [copies, 1, tokens, width]
        return _gather(output[:, 0].movedim(0, 1), context).movedim(2, 0)
    return _gather(output[0], context)


def _gather(local: Tensor, context: ForwardContext) -> Tensor:
    partition = context.partition
    if not isinstance(context.output, LastColumns):
        return partition.gather(local)
    last = partition.gather_last(local, context.output.count)
    # The model's own code goes on at the whole batch's shape.
    return nn.functional.pad(last, (0, 0) * (last.ndim - 2) + (partition.unpadded.shape[1] - last.shape[1], 0))


def _localize(partition: Partition, embedding: WholeEmbedding, states: object, value: Any) -> Any:
    """This rank's part of an argument that has the whole batch's `[batch or 1, tokens]`, or starts with `[tokens]`."""
    if not isinstance(value, Tensor):
        return value
    batch, tokens = partition.unpadded.shape
    if value.shape[:2] == (1, len(partition.rows)) and value.ndim == 3 and len(partition.rows) != tokens:
        return value  # the layer before has made it
    # A rank may hold just as many tokens as a row has. Its states are then no table that all rows share.
    rows = (batch,) if value is states else (1, batch)
    if id(value) in embedding.taken:
        return embedding.taken[id(value)]
    pairs = (d for d in range(value.ndim - 1) if value.shape[d] in rows and value.shape[d + 1] == tokens)
    if (dim := next(pairs, None)) is not None:
        local = partition.take(value, dim)
    elif value.shape[:1] == (tokens,):
        local = partition.take(value[None])[0]
    else:
        return value
    if not value.requires_grad:
        key = id(value)
        embedding.taken[key] = local
        weakref.finalize(value, embedding.taken.pop, key)  # or another tensor could come by the same id
    return local
