"""What a block keeps for backward: its checkpoint, the result of its attention, offload, and tiles of its MLP."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.compat.origins import packages_of
from sp_train.compat.subclass import map_instances
from sp_train.compat.torch import module_hooks
from sp_train.compat.zero import whole_shape
from sp_train.diffusion.attention import keeping
from sp_train.diffusion.blocks import BlockEntry
from sp_train.diffusion.tensor import BLOCK, ShardedTensor, TokenAxis, sharded
from sp_train.memory.offload import HostStore, HostStores, Offloaded
from sp_train.memory.randomness import own_randomness
from sp_train.memory.tiles import tile_tokens, tiled
from sp_train.strategies.function import SavedAttention

# A feed-forward block is tiled only if it is made of these, which are known to treat each token alone.
TOKENWISE_SOURCES = (
    *(f"torch.nn.modules.{name}" for name in ("linear", "activation", "dropout", "container")),
    *("diffusers.models.activations", "diffusers.models.attention", "peft.tuners.lora.layer"),
)
_checkpointed: ContextVar[bool] = ContextVar("checkpointed", default=False)


@dataclass
class BlockCheckpoint:
    """Stands in for a model's checkpoint function. That function sees plain shards, so any kind of it will do."""

    checkpoint: Callable[..., Any]
    stores: HostStores | None = None  # of the forward that is running

    @torch.compiler.disable
    def __call__(self, module: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        block: BlockEntry | None = getattr(module, BLOCK, None)
        if block is not None and not block.policy.recompute:
            return module(*args, **kwargs)
        if block is not None:
            args, kwargs = block.split_tokens(args, kwargs)  # first, or the checkpoint would keep the whole sequence
        self.stores = self.stores or HostStores()
        host = self.stores.next(prefetch_on_read=True) if block and block.policy.offload else None
        saved: list[SavedAttention] | None = [] if block and block.policy.keep_attention else None
        given = _axes(args)
        made: list[TokenAxis | None] = []

        def run(*shards: Any, **keywords: Any) -> Any:
            token = _checkpointed.set(True)
            try:
                with keeping(iter(()) if saved is None else _in_turn(saved, host)):
                    output = module(*_with_axes(shards, given), **keywords)
            finally:
                _checkpointed.reset(token)
            made[:] = _axes(output)
            return _shards(output)

        streams = {x.local.shape for x in args if isinstance(x, ShardedTensor) and x.ndim == 3}
        with _offloading(host, streams) if host else nullcontext():
            output = self.checkpoint(run, *_shards(args), **kwargs)
        if host:
            host.settle()
        return _with_axes(output, made)


def _in_turn(saved: list[SavedAttention], host: HostStore | None) -> Iterator[SavedAttention]:
    """Forward fills the list, and recomputation goes through it again."""
    for index in count():
        if index == len(saved):
            saved.append(SavedAttention(host))
        yield saved[index]


def _offloading(host: HostStore, shapes: set[torch.Size]) -> torch.autograd.graph.saved_tensors_hooks:
    """Only the block's own states go to the host. Its other inputs are the same for every block."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: host.put(x) if x.shape in shapes and x.numel() else x,
        lambda x: x.get() if isinstance(x, Offloaded) else x,
    )


def _axes(tree: Any) -> list[TokenAxis | None]:
    axes: list[TokenAxis | None] = []
    map_instances(Tensor, lambda x: axes.append(x.axis if isinstance(x, ShardedTensor) else None), tree)
    return axes


def _shards(tree: Any) -> Any:
    return map_instances(ShardedTensor, lambda x: x.local, tree)


def _with_axes(tree: Any, axes: list[TokenAxis | None]) -> Any:
    each = iter(axes)
    return map_instances(Tensor, lambda x: sharded(x.as_subclass(Tensor), axis) if (axis := next(each)) else x, tree)


def is_feed_forward(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("diffusers.models.attention", "FeedForward")


@torch.compiler.disable
def by_tiles(module: nn.Module, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """A feed-forward block's `forward`. Tiling recomputes, which is free only where a checkpoint would anyway."""
    x = args[0] if len(args) == 1 and not kwargs else None
    if not isinstance(x, ShardedTensor) or x.axis.dim == x.ndim - 1:
        return forward(*args, **kwargs)
    settings = x.axis.sharding.settings
    wanted = settings.tiled_mlp or _checkpointed.get() or not torch.is_grad_enabled()
    if not wanted or settings.tiled_mlp is False or not _can_tile(module):
        return forward(x)
    width = max(size for weight in module.parameters() for size in whole_shape(weight))
    tokens, local = settings.tile_tokens or tile_tokens(6 * width, x.device.type), x.local
    drops = any(isinstance(part, nn.Dropout) and part.p and part.training for part in module.modules())
    with own_randomness(x.device, x.axis.group.rank) if drops else nullcontext():
        rows = local.flatten(0, -2)
        rows = tiled(lambda tile, _: forward(tile[None]).squeeze(0), rows, module.parameters(), tokens, module)
    return sharded(rows.view(*local.shape[:-1], rows.shape[1]), x.axis)


def _can_tile(module: nn.Module) -> bool:
    """A hook or a patch must see all tokens at once. An engine's hook must also run equally often on every rank."""
    parts = [part for child in module.children() for part in child.modules()]
    stock = all(type(part).__module__ in TOKENWISE_SOURCES and "forward" not in vars(part) for part in parts)
    authors = {package for part in module.modules() for package in packages_of(type(part).forward)}
    return stock and authors <= {"torch", "diffusers", "peft"} and not any(any(module_hooks(part)) for part in parts)
