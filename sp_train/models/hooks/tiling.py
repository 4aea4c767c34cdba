"""What runs by tiles of tokens, and when: whole layers, dense MLPs, the embedding and the last norm."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.partition import expected_masks, work_of
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.compat.patching import intercept, interceptors, surrounded
from sp_train.compat.zero import is_partitioned, is_zero3_leaf, whole_shape
from sp_train.errors import UnsupportedModelError
from sp_train.memory.policy import KEYS_PER_WIDTH, layer_tile_tokens, memory_is_short
from sp_train.memory.tiles import tile_tokens, tiled
from sp_train.models.context import ForwardContext
from sp_train.models.parts import is_checkpointed
from sp_train.models.sharding import Sharding

# What transformers' models call these parts.
MLP_NAMES = ("mlp", "feed_forward", "ffn", "shared_mlp")
FINAL_NORM_NAMES = ("norm", "final_layernorm", "final_norm", "norm_f", "embedding_norm")


def may_tile_layers(sharding: Sharding) -> bool:
    """Whether some batch could have tiled layers. Unlike `tiles_layers`, it is alike on all ranks of the job."""
    return sharding.adapter.tiled_layers and sharding.settings.tiled_layers is not False


def refuse_untried_tiling(sharding: Sharding) -> None:
    if sharding.settings.tiled_layers and not sharding.adapter.tiled_layers:
        raise UnsupportedModelError(
            f"The layers of {type(sharding.parts.model).__name__} are not shown to give the same result by tiles of "
            "tokens. Leave tiled_layers out of the settings, or register an Adapter with tiled_layers=True."
        )


def tiles_layers(sharding: Sharding, unpadded: UnpaddedBatch) -> bool:
    """Whether this batch runs whole layers by tiles."""
    forced = sharding.settings.tiled_layers
    if not may_tile_layers(sharding) or not (forced or _tiling_pays(sharding, unpadded)):
        return False
    for reason in filter(None, map(sharding.changes.untiled.get, sharding.parts.layers)):
        sharding.warn_once("untiled", f"A layer runs in one piece and not by tiles, which takes more memory: {reason}.")
    return True


def _tiling_pays(sharding: Sharding, unpadded: UnpaddedBatch) -> bool:
    config = sharding.parts.decoder.config
    config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    fewest_keys = KEYS_PER_WIDTH * config.hidden_size
    if len(unpadded) < fewest_keys:
        return False
    if torch.is_grad_enabled() and not all(map(is_checkpointed, sharding.parts.layers)):
        return False
    states = len(unpadded) / sharding.group.size * config.hidden_size * sharding.parts.decoder.dtype.itemsize
    if not memory_is_short(states, len(sharding.parts.layers), sharding.group.device_memory):
        return False
    return float(work_of(expected_masks(unpadded, config)).mean()) >= fewest_keys


def tokens_in_a_tile(sharding: Sharding, own_tokens: float, device: torch.device) -> int:
    """For a layer and its MLP."""
    config = sharding.parts.decoder.config
    width = getattr(config, "intermediate_size", None)
    width = width if isinstance(width, int) else config.hidden_size
    return sharding.settings.tile_tokens or layer_tile_tokens(own_tokens, config.hidden_size, width, device.type)


@contextmanager
def tiling_embedding_and_norm(context: ForwardContext) -> Iterator[None]:
    """Inside, the embedding and the final norm are tiled if the layers are."""
    with ExitStack() as stack:
        for module in _embedding_and_norm(context.sharding) if context.tiled else ():
            stack.enter_context(surrounded(module, "forward", partial(_tiled_forward, context.sharding, module)))
        yield


def _embedding_and_norm(sharding: Sharding) -> list[nn.Module]:
    """Only single-weight modules, so that ZeRO-2 sees one order of gradients with or without tiling."""
    decoder = sharding.parts.decoder
    embeddings = [part for part in decoder.get_input_embeddings().modules() if isinstance(part, nn.Embedding)]
    norms = [child for name, child in decoder.named_children() if name in FINAL_NORM_NAMES]
    # Not by `.weight`: ZeRO-3 would gather it here, on these ranks alone.
    trained = [part for part in embeddings if any(p.requires_grad for p in part.parameters()) and not part.sparse]
    return [module for module in (*trained, *norms) if [name for name, _ in module.named_parameters()] == ["weight"]]


def _tiled_forward(
    sharding: Sharding, module: nn.Module, forward: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Any:
    if kwargs or len(args) != 1 or args[0].ndim < 2:
        return forward(*args, **kwargs)
    (x,) = args  # [batch, tokens, ...]
    # An embedding's tiles are large, since each makes a gradient for the whole table. A norm has several fp32 copies.
    width = sharding.parts.decoder.config.hidden_size * (1 if isinstance(module, nn.Embedding) else 16)
    tokens = sharding.settings.tile_tokens or tile_tokens(width, x.device.type)
    if x.shape[:2].numel() <= tokens or not sharding.may_tile(module):
        return forward(x)
    return _by_tiles(sharding, module, forward, x.flatten(0, 1), tokens).unflatten(0, x.shape[:2])


def _by_tiles(sharding: Sharding, module: nn.Module, forward: Callable[..., Tensor], x: Tensor, tokens: int) -> Tensor:
    foreign = module in sharding.changes.with_code
    return tiled(lambda tile, _: forward(tile[None]).squeeze(0), x, module.parameters(), tokens, module, foreign)


def tile_mlps(sharding: Sharding, layer: nn.Module) -> None:
    for name, mlp in layer.named_children():
        if name in MLP_NAMES and _is_dense(mlp):
            intercept(mlp, partial(_tiled_mlp, sharding, layer))
            if not sharding.adapter.tiled_layers:
                intercept(mlp, _with_own_result, "_call_impl")


def _with_own_result(mlp: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """ZeRO-3's hook on a leaf hands on a view that must not be changed, and Falcon's layer adds to it in place."""
    result = call(*args, **kwargs)
    return result.clone() if isinstance(result, Tensor) and any(map(is_partitioned, mlp.parameters())) else result


def is_tiled_mlp(module: nn.Module) -> bool:
    return _tiled_mlp in interceptors(module)


def _is_dense(mlp: nn.Module) -> bool:
    """A router's logits are recorded at each call. Stacked experts and convolutions have weights with three axes."""
    routes = any(hasattr(part, "experts") or hasattr(part, "router") for part in mlp.modules())
    return not routes and all(len(whole_shape(weight)) < 3 for weight in mlp.parameters())


def _tiled_mlp(
    sharding: Sharding, layer: nn.Module, mlp: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if kwargs or len(args) != 1 or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    (x,) = args
    tokens = tokens_in_a_tile(sharding, x.shape[:-1].numel(), x.device)
    if torch.is_grad_enabled():  # tiling recomputes, which is free only where a checkpoint would recompute anyway
        wanted = sharding.settings.tiled_mlp or is_checkpointed(layer)
    else:
        wanted = x.shape[:-1].numel() > tokens
    if not wanted or not is_zero3_leaf(mlp):
        return forward(x)
    rows = x.flatten(0, -2)
    # In one piece, its gradients still arrive as those of a rank that has tiles.
    tokens = tokens if sharding.may_tile(mlp) else len(rows)
    return _by_tiles(sharding, mlp, forward, rows, tokens).unflatten(0, x.shape[:-1])
