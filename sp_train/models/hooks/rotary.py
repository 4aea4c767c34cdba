"""Some rotary scalings go by the batch's highest position. A rank may not hold that token, so it appends one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.compat.patching import intercept
from sp_train.compat.torch import map_tensors, tensors_in
from sp_train.models.context import ForwardContext, LocalEmbedding, Training, active_context
from sp_train.models.sharding import Sharding, accepts

FIXED = ("default", "linear", "llama3", "proportional", "yarn")  # the scalings that are known not to


def hook_rotary(decoder: nn.Module) -> None:
    for module in _rotary_embeddings(decoder):
        intercept(module, _embed)


def scales_by_length(sharding: Sharding) -> bool:
    return not all(_is_fixed(sharding, module) for module in _rotary_embeddings(sharding.parts.decoder))


def _rotary_embeddings(decoder: nn.Module) -> list[nn.Module]:
    """Found by any of three marks. One with no `rope_type` that we know is taken to scale by length."""

    def is_rotary(name: str, module: nn.Module) -> bool:
        named = "rotary" in f"{name.rpartition('.')[2]} {type(module).__name__}".lower()
        return hasattr(module, "rope_type") or (
            (named or hasattr(module, "inv_freq")) and accepts(module, "position_ids")
        )

    return [module for name, module in decoder.named_modules() if is_rotary(name, module)]


def _is_fixed(sharding: Sharding, module: nn.Module) -> bool:
    kinds = getattr(module, "rope_type", "")  # one, or one for each type of layer
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    return all(kind in FIXED for kind in kinds) and module not in sharding.changes.with_code


@torch.compiler.disable
def _embed(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    context, positions = active_context(), kwargs.get("position_ids", args[1] if len(args) > 1 else None)
    if context is None or not isinstance(positions, Tensor) or _is_fixed(context.sharding, module):
        return forward(*args, **kwargs)

    def tables(positions: Tensor, last: Tensor) -> Any:
        longer = torch.cat([positions, last.to(positions).expand(*positions.shape[:-1], 1)], -1)
        if "position_ids" in kwargs:
            made = forward(*args, **kwargs | {"position_ids": longer})
        else:
            made = forward(args[0], longer, *args[2:], **kwargs)
        return map_tensors(lambda table: table[..., :-1, :], made)

    partition, local = context.partition, isinstance(context.embedding, LocalEmbedding)
    of_the_batch = positions.shape[-1] == (len(partition.rows) if local else partition.unpadded.shape[1])
    by_document = context.sharding.per_sample and isinstance(context.mode, Training) and not context.probing
    if by_document and of_the_batch and len(partition.unpadded.cu_seqlens) > 1:
        return _by_document(context, positions, tables)
    if isinstance(context.embedding, LocalEmbedding):
        return tables(positions, context.embedding.last_position)
    return forward(*args, **kwargs)


def _by_document(context: ForwardContext, positions: Tensor, tables: Callable[[Tensor, Tensor], Any]) -> Any:
    """Each token's tables under its own document's highest position. `positions` are `[..., batch or 1, tokens]`."""
    partition, unpadded = context.partition, context.partition.unpadded
    if local := isinstance(context.embedding, LocalEmbedding):
        highest = partition.gather(positions.reshape(-1, positions.shape[-1]).amax(0))
    else:
        positions = positions.expand(*positions.shape[:-2], *unpadded.shape)
        highest = positions.reshape(-1, *unpadded.shape).amax(0)
    documents = unpadded.pick(highest).split(unpadded.cu_seqlens.diff().tolist())
    last = unpadded.spread(unpadded.per_token(torch.stack([document.max() for document in documents])))
    last, order = (partition.take(last) if local else last).flatten().sort(stable=True)
    values, counts = last.unique_consecutive(return_counts=True)

    order = order.to(positions.device, non_blocking=True)
    runs = positions.flatten(-2)[..., None, order].split(counts.tolist(), -1)
    # A dynamic scaling remembers the highest position so far. A short row resets it, and the others then rise.
    first = tables(runs[0][..., :1] * 0, values[0] * 0)
    parts = iter(zip(*(tensors_in(tables(run, value)) for run, value in zip(runs, values, strict=True)), strict=True))

    def joined(_: Tensor) -> Tensor:
        table = torch.cat(next(parts), -2)[..., order.argsort(), :]
        return table.squeeze(-3).unflatten(-2, positions.shape[-2:])

    return map_tensors(joined, first)
