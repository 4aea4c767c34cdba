"""Hooks on the decoder layers. They run outside each layer's checkpoint, so a checkpoint keeps only local tensors."""

from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.memory.tiles import tile_tokens, tiled
from sp_train.models.context import ForwardContext, ShardedMask, active_context
from sp_train.models.parts import is_checkpointed
from sp_train.models.sharding import Sharding


def hook_layers(sharding: Sharding) -> None:
    layers = sharding.parts.layers
    for layer in layers:
        if any(type(module).__name__ in sharding.adapter.mixers for module in layer.modules()):
            layer.register_forward_pre_hook(_hand_over_call, with_kwargs=True, prepend=True)
        layer.register_forward_pre_hook(_enter, with_kwargs=True, prepend=True)
        layer.register_forward_hook(partial(_leave, last=layer is layers[-1]), with_kwargs=True, always_call=True)
        if sharding.settings.tiled_mlp is not False:
            for mlp in filter(_is_dense_mlp, layer.children()):
                vars(mlp)["_sp_train_mlp"] = sharding, layer, mlp.forward
                mlp.forward = MethodType(_tiled_mlp, mlp)


def tiles_freely(module: nn.Module) -> bool:
    """Whether ranks may run this module's forward unequally often. ZeRO-3 gathers weights at each call of a child."""
    partitioned = any(hasattr(parameter, "ds_id") for child in module.children() for parameter in child.parameters())
    return not partitioned or bool(getattr(module, "_z3_leaf", False))


def tiled_modules(sharding: Sharding) -> list[nn.Module]:
    """The modules whose weights ZeRO-3 should gather all at once."""
    model = sharding.parts.model
    modules = [module for module in model.modules() if "_sp_train_mlp" in vars(module)]
    modules += [module for module in model.modules() if "_sp_train_replicated" in vars(module)]
    head = model.get_output_embeddings()
    return modules if head is None or not list(head.children()) else [*modules, head]


def _context_of(args: tuple, kwargs: dict[str, Any]) -> ForwardContext | None:
    # A checkpoint wrapper from outside transformers runs these hooks again, after the forward has ended.
    masks = (value for value in (*args, *kwargs.values()) if isinstance(value, ShardedMask))
    context = next((mask.context for mask in masks), active_context())
    return None if context is None or context.decoding else context


@torch.compiler.disable
def _enter(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    if (context := _context_of(args, kwargs)) is None:
        return None
    recomputed = is_checkpointed(layer) and torch.is_grad_enabled()

    def prepare(value: Any) -> Any:
        if isinstance(value, ShardedMask):
            return value.keeping() if recomputed and context.settings.keep_attention else value
        if type(value) in (tuple, list):
            return type(value)(map(prepare, value))
        if type(value) is dict and any(isinstance(item, tuple | ShardedMask) for item in value.values()):
            return {key: prepare(item) for key, item in value.items()}
        return _localize(value, context) if isinstance(value, Tensor) and not context.lean else value

    prepared = prepare(args), {name: prepare(value) for name, value in kwargs.items()}
    if recomputed and context.settings.offload_activations:
        offloading = context.scratch["offloading"] = ExitStack()
        offloading.enter_context(torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host))
    return prepared


def _to_host(x: Tensor) -> tuple[Tensor, torch.device]:
    """Not by `save_on_cpu`, which in torch 2.11 waits for the device."""
    return x.detach().to("cpu", non_blocking=True), x.device


def _from_host(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1], non_blocking=True)


@torch.compiler.disable
def _hand_over_call(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    """A recurrent layer gets a padding mask or None. It needs the call instead, also when it is recomputed."""
    if (
        (context := active_context()) is None
        or context.decoding
        or isinstance(kwargs.get("attention_mask"), ShardedMask)
    ):
        return None
    return (args, kwargs | {"attention_mask": ShardedMask(context, None)}) if "attention_mask" in kwargs else None


@torch.compiler.disable
def _leave(layer: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any = None, *, last: bool) -> Any:
    if (context := _context_of(args, kwargs)) is None:
        return None
    if offloading := context.scratch.pop("offloading", None):
        offloading.close()
    if not last or context.lean or output is None:
        return None
    if isinstance(output, Tensor):
        if output.ndim == 4 and output.shape[1:3] == (1, len(context.partition.rows)):  # [copies, 1, tokens, width]
            return _gather(output[:, 0].movedim(0, 1), context).movedim(2, 0)
        return _gather(output[0], context)
    return type(output)([_gather(output[0][0], context), *output[1:]])


def _gather(local: Tensor, context: ForwardContext) -> Tensor:
    if not context.last_columns:
        return context.partition.gather(local)
    last = context.partition.gather_last(
        local, context.last_columns
    )  # the model's own code goes on at the whole batch's shape
    return nn.functional.pad(last, (0, 0) * (last.ndim - 2) + (context.partition.unpadded.shape[1] - last.shape[1], 0))


def _localize(value: Tensor, context: ForwardContext) -> Tensor:
    """This rank's part of an argument that has the whole batch's `[batch or 1, tokens]`, or starts with `[tokens]`."""
    partition, (batch, tokens) = context.partition, context.partition.unpadded.shape
    if value.shape[:2] == (1, len(partition.rows)) and value.ndim == 3 and len(partition.rows) != tokens:
        return value  # the states that the layer before has made
    if id(value) not in context.scratch:
        pairs = (d for d in range(value.ndim - 1) if value.shape[d] in (1, batch) and value.shape[d + 1] == tokens)
        if (dim := next(pairs, None)) is not None:
            local = partition.take(value, dim)
        elif value.shape[:1] == (tokens,):
            local = partition.take(value[None])[0]
        else:
            return value
        if value.requires_grad:
            return local
        context.scratch[id(value)] = (
            local,
            value,
        )  # rotary tables: cut once for all layers, and held so the id stays taken
    return context.scratch[id(value)][0]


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
    if not wanted or kwargs or len(args) != 1 or torch.compiler.is_compiling() or not tiles_freely(mlp):
        return forward(*args, **kwargs)
    (x,) = args
    width = getattr(config, "intermediate_size", None)
    # Six tensors of that width are alive in a gated MLP's backward.
    tokens = settings.tile_tokens or tile_tokens(6 * (width if isinstance(width, int) else x.shape[-1]), x.device.type)
    rows = tiled(lambda tile, _: forward(tile[None]).squeeze(0), x.flatten(0, -2), mlp.parameters(), tokens)
    return rows.unflatten(0, x.shape[:-1])
