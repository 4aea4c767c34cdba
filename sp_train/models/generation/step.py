"""A decoding step: every rank runs the batch's new tokens as the plain model would, but on its part of the cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sp_train.batch.partition import Partition
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.comm.groups import Group
from sp_train.errors import SequenceParallelError
from sp_train.kernels import Scores
from sp_train.layout.placement import Layout, Placement
from sp_train.layout.plan import Block
from sp_train.layout.ranges import Ranges, search
from sp_train.layout.rows import Rows
from sp_train.models.context import ForwardContext, activate
from sp_train.models.generation.cache import ShardedCache
from sp_train.models.generation.index import ROW, CacheIndex, in_turn, number
from sp_train.models.generation.masks import CacheMask
from sp_train.models.masks import MaskFunction
from sp_train.models.sharding import Sharding
from sp_train.strategies.decoding import decode, plan_decoding


def step(sharding: Sharding, forward: Callable[..., Any], inputs: dict[str, Any], cache: ShardedCache) -> Any:
    batch, tokens = inputs["input_ids"].shape
    if tokens != 1:
        raise SequenceParallelError(f"A sharded cache takes one token a row after the prompt, and was given {tokens}.")
    group, column, rows = sharding.group, cache.get_seq_length(), torch.arange(batch)
    arriving = in_turn(number(rows, column), group.size)
    cache.expect(arriving, Rows(arriving[group.rank] // ROW), torch.full((batch,), column + 1))

    def make_mask(mask_function: MaskFunction, first_key: int, device: torch.device) -> StepMask:
        row = rows.to(device)
        own, head = torch.full_like(row, column), row.new_zeros(())

        def sees(keys: Tensor) -> Tensor:
            return mask_function(row, head, own, keys)

        lo, hi = search(sees, own, torch.full_like(row, first_key), own + 1)
        return StepMask(context, cache, Ranges(number(rows, lo.cpu()), number(rows, hi.cpu())))

    undivided = Partition(
        UnpaddedBatch((batch, 1), rows, torch.arange(batch + 1)), Layout(1, 1), Placement((rows,)), Group()
    )
    context = ForwardContext(sharding, undivided, sharding.settings, cached_mask=make_mask, decoding=True)
    with activate(context):
        outputs = forward(**inputs)
    cache.progress.length += 1
    return outputs


class StepMask(CacheMask[list[Block]]):
    def plan_for(self, index: CacheIndex) -> list[Block]:
        return plan_decoding(self.ranges, index.own)

    def run(
        self, query: Tensor, k: Tensor, v: Tensor, plan: list[Block], scores: Scores, sinks: Tensor | None
    ) -> Tensor:
        group, kernel = self.cache.progress.group, self.context.settings.kernel
        return decode(query[:, :, 0], k, v, plan, group, scores, sinks=sinks, kernel=kernel)[:, None]
