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


def plan_for_joined_media(mask_function: MaskFunction, partition: Partition, device: torch.device) -> Plan | None:
    """None if the model's mask is not of that kind."""
    unpadded, group = partition.unpadded, partition.group
    if partition.tree is not None or not len(unpadded):
        return None
    flat_index, width = unpadded.flat_index.to(device), unpadded.shape[1]

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        query, key = flat_index[queries.to(device)], flat_index[keys.to(device)]
        return mask_function(query // width, query.new_zeros(()), query % width, key % width).expand(key.shape).cpu()

    borders, own = unpadded.attention_cu_seqlens, torch.arange(len(unpadded))
    start, end = (edge.repeat_interleave(borders.diff()) for edge in (borders[:-1], borders[1:]))
    sees_next = (own + 1 < end) & sees(own, (own + 1).minimum(end - 1))
    is_media = sees_next | sees_next.roll(1)

    # Keys at every scale of distance. Seeded, so that all ranks reach the same verdict.
    where, scale, side = torch.rand(3, SPOT_CHECKS + len(own) // 16, generator=torch.Generator().manual_seed(0))
    queries = (where * len(own)).long().clamp_(max=len(own) - 1)
    room = torch.where(side < 0.5, start[queries] - queries, end[queries] - 1 - queries)
    keys = queries + room.sign() * ((room.abs() + 2) ** scale - 1).long().minimum(room.abs())
    if not torch.equal(sees(queries, keys), (keys <= queries) | (is_media[queries] & is_media[keys])):
        return None

    counted = torch.cat([own.new_zeros(1), is_media.cumsum(0)])
    media_so_far, first_text = counted[own + 1] - counted[start], start + counted[end] - counted[start]
    media = Ranges(start, torch.where(is_media, first_text, start + media_so_far))
    text = Ranges(first_text, first_text + own + 1 - start - media_so_far)
    numbers = torch.where(is_media, start + media_so_far, text.hi) - 1
    renumbered = Placement(tuple(numbers[positions] for positions in partition.placement.owned))
    return make_plan(Mask((media, text)), partition.placement, renumbered, partition.layout, group.rank, group.nodes)
