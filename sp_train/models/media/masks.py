"""The mask of Molmo: causal, but all of a document's media tokens see each other, across the text between them.

In the order of the tokens, a query would need a range for each later image or frame. So the keys are numbered anew,
each document's media first and then its text. A query then sees one range of each kind.
"""

import torch
from torch import Tensor

from sp_train.batch.partition import Partition
from sp_train.layout.mask import Mask
from sp_train.layout.placement import Placement
from sp_train.layout.plan import Plan, make_plan
from sp_train.layout.ranges import Ranges
from sp_train.models.context import MaskFunction

SPOT_CHECKS = 2**14  # pairs of a query and a key, and one more for every 16 tokens


def pairs_to_check(start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    """Queries, and keys at every scale of distance from them, given the borders of each token's document.

    They are seeded, so that all ranks reach the same verdict.
    """
    tokens, generator = len(start), torch.Generator().manual_seed(0)
    count = min(SPOT_CHECKS + tokens // 16, 8 * tokens * int((end - start).max()))
    where, scale, side = torch.rand(3, count, generator=generator, device="cpu").to(start.device)
    queries = (where * tokens).long().clamp_(max=tokens - 1)
    room = torch.where(side < 0.5, start[queries] - queries, end[queries] - 1 - queries)
    return queries, queries + room.sign() * ((room.abs() + 2) ** scale - 1).long().minimum(room.abs())


def plan_for_joined_media(mask_function: MaskFunction, partition: Partition, device: torch.device) -> Plan | None:
    """None if the model's mask is not of that kind."""
    unpadded, group = partition.unpadded, partition.group
    if partition.tree is not None or not len(unpadded):
        return None
    flat_index, width = unpadded.flat_index.to(device), unpadded.shape[1]

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        query, key = flat_index[queries.to(device)], flat_index[keys.to(device)]
        return mask_function(query // width, query.new_zeros(()), query % width, key % width).expand(key.shape).cpu()

    borders, own = unpadded.attention_cu_seqlens, torch.arange(len(unpadded), device="cpu")
    start, end = (edge.repeat_interleave(borders.diff()) for edge in (borders[:-1], borders[1:]))
    # A token that sees the next one is a media token. So is every other that it sees ahead, or that looks ahead to it.
    sees_next = (own + 1 < end) & sees(own, (own + 1).minimum(end - 1))
    anchor = torch.full_like(own, -1).scatter_reduce_(0, start[sees_next], own[sees_next], "amax")[start]
    is_media = (anchor >= 0) & sees(own.minimum(anchor.clamp(min=start)), own.maximum(anchor))

    queries, keys = pairs_to_check(start, end)
    if not torch.equal(sees(queries, keys), (keys <= queries) | (is_media[queries] & is_media[keys])):
        return None

    counted = torch.cat([own.new_zeros(1), is_media.cumsum(0)])
    media_so_far, first_text = counted[own + 1] - counted[start], start + counted[end] - counted[start]
    media = Ranges(start, torch.where(is_media, first_text, start + media_so_far))
    text = Ranges(first_text, first_text + own + 1 - start - media_so_far)
    numbers = torch.where(is_media, start + media_so_far, text.hi) - 1
    renumbered = Placement(tuple(numbers[positions] for positions in partition.placement.owned))
    return make_plan(Mask((media, text)), partition.placement, renumbered, partition.layout, group.rank, group.nodes)
