"""Keeps the groups of a job in step, when some have more images, video or audio than others."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from sp_train.batch.media import Outline, holds_pixels
from sp_train.comm.collectives import gather_integers
from sp_train.comm.device import wire_device
from sp_train.comm.failures import on_every_rank
from sp_train.comm.groups import Group
from sp_train.compat.zero import is_partitioned, is_trained_by_zero
from sp_train.errors import SequenceParallelError
from sp_train.models.media.layout import Inputs
from sp_train.models.parts import ModelParts


@dataclass(frozen=True)
class Calls:
    """How often a rank calls a tower, and what it hands over when it has too little of its own."""

    count: int = 0
    pieces: int = 0  # the most in one call
    dummy: Outline | None = None
    irregular: bool = False  # as in `VisionTower`: all ranks then need the same dummy
    whole: bool = False  # whether the tower takes the whole batch


def agree_on_calls(own: Sequence[Calls], backbone: Any, group: Group) -> list[Calls]:
    """The calls that this group must make, given those that its own batch needs.

    An engine gathers weights and reduces gradients over all ranks, in the order in which it meets them, so a call
    that any rank makes, all must. Making every call always would spare this question, but an unused tower would
    then get gradients of zero in place of none, and with them weight decay and optimizer state.
    """
    if group.count == 1 or not any(map(involves_all_ranks, tower_modules(backbone))):
        return list(own)
    rows = [[x.count, x.pieces, x.dummy is None or x.irregular, x.whole, not x.whole] for x in own]
    most = torch.tensor(rows, dtype=torch.int32, device=wire_device(dist.group.WORLD))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    agreed = most.tolist()
    if any(whole and divided for *_, whole, divided in agreed):
        raise SequenceParallelError("The tower has a hook or a patch on some ranks only. Put it on all, or on none.")
    dummies = [calls.dummy for calls in own]
    if any(count and asks for count, _, asks, *_ in agreed):  # only a real piece shows what the tower takes
        everyone = on_every_rank(lambda: [calls.dummy for calls in own])
        dummies = [best_dummy(filter(None, outlines)) for outlines in zip(*everyone, strict=True)]
    return [Calls(count, pieces, dummy) for (count, pieces, *_), dummy in zip(agreed, dummies, strict=True)]


def require_same_towers(owner: Any, inputs: Inputs, group: Group) -> None:
    """For a model that calls its towers by itself, so that no dummy can be handed to them."""
    if group.count == 1 or not any(_is_sharded(module) for part in tower_parts(owner) for module in part.modules()):
        return
    given = [key for key, x in inputs.items() if holds_pixels(key) and isinstance(x, Tensor) and x.is_floating_point()]
    sounds = sum("audio" in key or "input_features" in key for key in given)
    everyone = gather_integers([len(given) - sounds, sounds], Group.of(dist.group.WORLD))  # type: ignore[arg-type]
    if any(counts != everyone[0] for counts in everyone):
        raise SequenceParallelError(
            f"One group's batch has media of a kind that another's lacks. {type(owner).__name__} calls its towers by "
            "itself, and under ZeRO or FSDP all ranks must call them alike. Set size to the job's "
            f"{len(everyone)} ranks, so that there is one group, or give every sample the same kinds of media."
        )


def best_dummy(outlines: Iterable[Outline]) -> Outline | None:
    """The smallest of those that have every kind of tensor, and so pass through all of the tower."""
    return min(outlines, key=lambda outline: (-len(outline.beside), outline.cost), default=None)


def tower_owner(parts: ModelParts) -> Any:
    """The module whose forward merges the features. Most models keep their towers in the backbone."""
    return parts.model if parts.backbone is parts.decoder else parts.backbone


def tower_parts(backbone: Any, audio: bool | None = None) -> list[nn.Module]:
    """The backbone's children but the language model: all, those for `audio`, or those for the rest."""
    decoder = backbone.get_decoder()
    named = [(name, child) for name, child in backbone.named_children() if decoder not in (child, *child.children())]
    return [child for name, child in named if audio in (None, "audio" in name or "sound" in name)]


def tower_modules(backbone: Any) -> Iterator[nn.Module]:
    """The backbone, and all that is in its `tower_parts`."""
    yield backbone
    for part in tower_parts(backbone):
        yield from part.modules()


def _is_sharded(module: nn.Module) -> bool:
    """Its weights or its gradients. DDP, unlike these engines, can be told to look for unused weights."""
    return isinstance(module, FSDPModule | FullyShardedDataParallel) or any(
        is_partitioned(parameter) or (is_trained_by_zero(parameter) and torch.is_grad_enabled())
        for parameter in module.parameters(recurse=False)
    )


def involves_all_ranks(module: nn.Module) -> bool:
    """Whether an engine makes a collective of all the job's ranks for a call of it, in forward or in backward."""
    trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters(recurse=False))
    return trained or _is_sharded(module)
