"""Layers with one set of experts for text and another for pictures, as ERNIE 4.5 VL's have.

Such a layer skips the second set if it has no picture token, as is usual for some ranks of a group. An engine needs all
ranks to use the same weights. So while any rank has such a token, each call gets one more of both kinds.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sp_train.comm.collectives import gather_integers
from sp_train.comm.groups import Group
from sp_train.compat.patching import intercept
from sp_train.models.media.lockstep import involves_all_ranks
from sp_train.models.sharding import Inputs, Sharding, accepts

KINDS = "moe_mm_token_type_ids"  # 0 for a token of text


def hook_picture_experts(layers: Sequence[nn.Module]) -> None:
    for block in (child for layer in layers for child in layer.children() if accepts(child, KINDS)):
        intercept(block, _with_both_kinds)


def with_agreed_kinds(sharding: Sharding, inputs: Inputs, shape: tuple[int, int]) -> Inputs:
    """The whole batch's arguments, which hold the tokens' kinds if any group has a picture, and otherwise do not."""
    if not accepts(sharding.parts.decoder, KINDS):
        return inputs
    kinds = inputs.get(KINDS)
    has_pictures = kinds is not None and bool(kinds.any())
    if sharding.group.count > 1 and any(map(involves_all_ranks, sharding.parts.decoder.modules())):
        job = Group.of(dist.group.WORLD)  # type: ignore[arg-type]
        has_pictures = any(answer for (answer,) in gather_integers([has_pictures], job))
    if has_pictures and kinds is None:
        kinds = torch.zeros(shape, dtype=torch.int64, device=sharding.device)
    return inputs | {KINDS: kinds if has_pictures else None}


def _with_both_kinds(
    block: nn.Module, forward: Callable[..., tuple[Tensor, Tensor]], /, states: Tensor, kinds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`states` is `[batch, tokens, width]`. The result is the new states, and the router's logits for each token."""
    if kinds is None:
        return forward(states, kinds)
    rows, both = len(states), torch.arange(2, dtype=kinds.dtype, device=kinds.device)
    output, logits = forward(nn.functional.pad(states, (0, 0, 0, 2)), torch.cat([kinds, both.expand(rows, 2)], 1))
    return output[:, :-2], logits.unflatten(0, (rows, -1))[:, :-2].flatten(0, 1)
