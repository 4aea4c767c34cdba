"""Hooks on the decoder layers. They run outside each layer's checkpoint, so a checkpoint keeps only local tensors."""

import weakref
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.partition import Partition
from sp_train.integrations.zero import gathers_once
from sp_train.memory.tiles import tile_tokens, tiled
from sp_train.models.context import (
    Decoding,
    ForwardContext,
    LastColumns,
    LocalEmbedding,
    ShardedMask,
    WholeEmbedding,
    context_among,
)
from sp_train.models.parts import is_checkpointed
from sp_train.models.sharding import Sharding


def hook_layers(sharding: Sharding) -> None:
    layers, mixers = sharding.parts.layers, set(sharding.mixers)
    for layer in layers:
        hooks = _LayerHooks(last=layer is layers[-1])
        if mixers.intersection(layer.modules()):
            layer.register_forward_pre_hook(_hand_over_context, with_kwargs=True, prepend=True)
        layer.register_forward_pre_hook(hooks.enter, with_kwargs=True, prepend=True)
        layer.register_forward_hook(hooks.leave, with_kwargs=True, always_call=True)
        if sharding.settings.tiled_mlp is not False:
            for mlp in filter(_is_dense_mlp, layer.children()):
                vars(mlp)["_sp_train_mlp"] = sharding, layer, mlp.forward
                mlp.forward = MethodType(_tiled_mlp, mlp)


def tiled_modules(sharding: Sharding) -> list[nn.Module]:
    """The modules whose weights ZeRO-3 should gather all at once."""
    model = sharding.parts.model
    modules = [module for module in model.modules() if "_sp_train_mlp" in vars(module)]
    modules += [module for module in model.modules() if "_sp_train_replicated" in vars(module)]
    head = model.get_output_embeddings()
    return modules if head is None or not list(head.children()) else [*modules, head]


def _sharded_context(args: tuple, kwargs: dict[str, Any]) -> ForwardContext | None:
    # A checkpoint wrapper from outside transformers runs these hooks again, after the forward has ended.
    context = context_among((*args, *kwargs.values()))
    return None if context is None or isinstance(context.mode, Decoding) else context


class _LayerHooks:
    def __init__(self, last: bool) -> None:
        self._last, self._offloading = last, ExitStack()

    @torch.compiler.disable
    def enter(self, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        if (context := _sharded_context(args, kwargs)) is None:
            return None
        recomputed, embedding = is_checkpointed(layer) and torch.is_grad_enabled(), context.embedding

        def prepare(value: Any) -> Any:
            if isinstance(value, ShardedMask):
                return value.keeping() if recomputed and context.settings.keep_attention else value
            if type(value) in (tuple, list):
                return type(value)(map(prepare, value))
            if type(value) is dict and any(isinstance(item, tuple | ShardedMask) for item in value.values()):
                return {key: prepare(item) for key, item in value.items()}
            if isinstance(value, Tensor) and isinstance(embedding, WholeEmbedding):
                return _localize(value, context.partition, embedding)
            return value

        prepared = prepare(args), {name: prepare(value) for name, value in kwargs.items()}
        if recomputed and context.settings.offload_activations:
            self._offloading.enter_context(torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host))
        return prepared

    @torch.compiler.disable
    def leave(self, layer: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any = None) -> Any:
        self._offloading.close()
        context = _sharded_context(args, kwargs)
        if not self._last or output is None or context is None or isinstance(context.embedding, LocalEmbedding):
            return None
        if not isinstance(output, Tensor):
            return type(output)([_gather(output[0][0], context), *output[1:]])
        if output.ndim == 4 and output.shape[1:3] == (1, len(context.partition.rows)):  # [copies, 1, tokens, width]
            return _gather(output[:, 0].movedim(0, 1), context).movedim(2, 0)
        return _gather(output[0], context)


def _to_host(x: Tensor) -> tuple[Tensor, torch.device]:
    """Not by `save_on_cpu`, which in torch 2.11 waits for the device."""
    return x.detach().to("cpu", non_blocking=True), x.device


def _from_host(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1], non_blocking=True)


@torch.compiler.disable
def _hand_over_context(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    """A mixer is handed a padding mask or None. It needs the context instead, also when it is recomputed."""
    context = _sharded_context(args, kwargs)
    if context is None or "attention_mask" not in kwargs or isinstance(kwargs["attention_mask"], ShardedMask):
        return None
    return args, kwargs | {"attention_mask": ShardedMask(context, None)}


def _gather(local: Tensor, context: ForwardContext) -> Tensor:
    partition = context.partition
    if not isinstance(context.output, LastColumns):
        return partition.gather(local)
    last = partition.gather_last(local, context.output.count)
    # The model's own code goes on at the whole batch's shape.
    return nn.functional.pad(last, (0, 0) * (last.ndim - 2) + (partition.unpadded.shape[1] - last.shape[1], 0))


def _localize(value: Tensor, partition: Partition, embedding: WholeEmbedding) -> Tensor:
    """This rank's part of an argument that has the whole batch's `[batch or 1, tokens]`, or starts with `[tokens]`."""
    batch, tokens = partition.unpadded.shape
    if value.shape[:2] == (1, len(partition.rows)) and value.ndim == 3 and len(partition.rows) != tokens:
        return value  # the states that the layer before has made
    if id(value) in embedding.taken:
        return embedding.taken[id(value)]
    pairs = (d for d in range(value.ndim - 1) if value.shape[d] in (1, batch) and value.shape[d + 1] == tokens)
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


def _is_dense_mlp(module: nn.Module) -> bool:
    # A router's logits are recorded at each call, and a convolution mixes tokens.
    parts = [f"{name} {type(part).__name__}".lower() for name, part in module.named_modules()]
    plain = not any(word in part for part in parts for word in ("expert", "router", "conv1d"))
    return type(module).__name__.endswith("MLP") and plain


def _tiled_mlp(mlp: nn.Module, *args: Any, **kwargs: Any) -> Any:
    sharding, layer, forward = vars(mlp)["_sp_train_mlp"]
    settings, config = sharding.settings, sharding.parts.decoder.config
    # Tiling recomputes. That is free where a checkpoint would recompute anyway, or where there is no backward.
    wanted = settings.tiled_mlp or is_checkpointed(layer) or not torch.is_grad_enabled()
    if not wanted or kwargs or len(args) != 1 or torch.compiler.is_compiling() or not gathers_once(mlp):
        return forward(*args, **kwargs)
    (x,) = args
    width = getattr(config, "intermediate_size", None)
    # Six tensors of that width are alive in a gated MLP's backward.
    tokens = settings.tile_tokens or tile_tokens(6 * (width if isinstance(width, int) else x.shape[-1]), x.device.type)
    rows = tiled(lambda tile, _: forward(tile[None]).squeeze(0), x.flatten(0, -2), mlp.parameters(), tokens)
    return rows.unflatten(0, x.shape[:-1])
