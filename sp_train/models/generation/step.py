"""A decoding step: every rank runs the batch's new tokens as the plain model would, but on its part of the cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sp_train.batch.partition import Partition
from sp_train.errors import SequenceParallelError
from sp_train.kernels import Scores
from sp_train.layout.mask import Mask
from sp_train.layout.plan import Block
from sp_train.layout.ranges import Ranges, search
from sp_train.layout.rows import Rows
from sp_train.models.context import Decoding, ForwardContext, MaskFunction, activate
from sp_train.models.generation.cache import CacheState, ShardedCache
from sp_train.models.generation.index import ROW, CacheIndex, in_turn, number
from sp_train.models.generation.masks import CacheMask
from sp_train.models.sharding import Sharding
from sp_train.strategies.decoding import decode, plan_decoding


def step(sharding: Sharding, forward: Callable[..., Any], inputs: dict[str, Any], cache: ShardedCache) -> Any:
    batch, tokens = inputs["input_ids"].shape
    if tokens != 1:
        raise SequenceParallelError(f"A sharded cache takes one token a row after the prompt, and was given {tokens}.")
    group, column, rows = sharding.group, cache.get_seq_length(), torch.arange(batch)
    arriving = in_turn(number(rows, column), group.size)
    cache.expect(arriving, Rows(arriving[group.rank] // ROW), torch.full((batch,), column + 1))

    def make_mask(
        context: ForwardContext, mask_function: MaskFunction, first_key: int, device: torch.device
    ) -> StepMask:
        row = rows.to(device)
        own, head = torch.full_like(row, column), row.new_zeros(())

        def sees(keys: Tensor) -> Tensor:
            return mask_function(row, head, own, keys)

        lo, hi = search(sees, own, torch.full_like(row, first_key), own + 1)
        return StepMask(context, cache, _keys_seen(lo.cpu(), hi.cpu(), cache.state))

    with activate(ForwardContext(sharding, Partition.undivided(batch, 1), Decoding(make_mask))):
        outputs = forward(**inputs)
    cache.state.length += 1
    return outputs


def _keys_seen(lo: Tensor, hi: Tensor, state: CacheState) -> Mask:
    """From each row's range of columns to key numbers. A repeated prompt's keys are its first row's."""
    rows, border = torch.arange(len(lo)), state.prompt_length
    if torch.equal(rows, state.prompt_rows):
        return Mask((Ranges(number(rows, lo), number(rows, hi)),))
    prompt = Ranges(number(state.prompt_rows, lo.clamp(max=border)), number(state.prompt_rows, border))
    return Mask((prompt, Ranges(number(rows, lo.clamp(min=border)), number(rows, hi))))


class StepMask(CacheMask[list[Block]]):
    def plan_for(self, index: CacheIndex) -> list[Block]:
        return plan_decoding(self.mask, index.own)

    def run(
        self, query: Tensor, k: Tensor, v: Tensor, plan: list[Block], scores: Scores, sinks: Tensor | None
    ) -> Tensor:
        group, kernel = self.cache.state.group, self.context.settings.kernel
        return decode(query[:, :, 0], k, v, plan, group, scores, sinks=sinks, kernel=kernel)[:, None]
