"""A decoding step: a rank runs its rows' new tokens as the plain model would, but on its part of the cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sp_train.batch.partition import Partition
from sp_train.comm.collectives import all_gather
from sp_train.errors import SequenceParallelError
from sp_train.kernels import Scores
from sp_train.layout.plan import Block
from sp_train.layout.ranges import search
from sp_train.layout.rows import Rows
from sp_train.models.context import Decoding, ForwardContext, LocalEmbedding, MaskFunction, activate
from sp_train.models.generation.cache import ShardedCache
from sp_train.models.generation.index import CacheIndex, round_robin
from sp_train.models.generation.key_map import ROW, key_number
from sp_train.models.generation.masks import KeyNumberMask
from sp_train.models.sharding import Inputs, Sharding
from sp_train.strategies.decoding import decode, plan_decoding


def step(sharding: Sharding, forward: Callable[..., Any], inputs: Inputs, cache: ShardedCache) -> Any:
    batch, tokens = inputs["input_ids"].shape
    if tokens != 1:
        raise SequenceParallelError(f"A sharded cache takes one token a row after the prompt, and was given {tokens}.")
    state = cache.state
    if len(state.rows) == batch and state.row_counts is None:
        return _run(sharding, forward, inputs, cache, None)

    # Length-dependent rotary scaling goes by the whole batch's highest position.
    embedding = LocalEmbedding(inputs["position_ids"].max())
    own = slice(int(state.rows[0]), int(state.rows[-1]) + 1)
    outputs = _run(sharding, forward, _only_rows(inputs, own), cache, embedding)
    logits, first = outputs.logits, own.start
    if state.row_counts and state.gathers_logits:
        logits, first = all_gather(logits[: state.row_counts[sharding.group.rank]], state.row_counts, sharding.group), 0
    # The other rows get zeros. Their tokens come from the rank that decodes them, or they were only scored.
    outputs["logits"] = nn.functional.pad(logits, (0, 0, 0, 0, first, batch - first - len(logits)))
    return outputs


def _run(
    sharding: Sharding,
    forward: Callable[..., Any],
    inputs: Inputs,
    cache: ShardedCache,
    embedding: LocalEmbedding | None,
) -> Any:
    state = cache.state
    rows, column = state.rows, state.length
    arriving = round_robin(key_number(rows, column), state.group.size)
    cache.expect(arriving, Rows(arriving[state.group.rank] // ROW - rows[0]), torch.full_like(rows, column + 1))

    def make_mask(
        context: ForwardContext, mask_function: MaskFunction, first_key: int, device: torch.device
    ) -> StepMask:
        row = torch.arange(len(rows), device=device)
        own, head = torch.full_like(row, column), row.new_zeros(())

        def sees(keys: Tensor) -> Tensor:
            return mask_function(row, head, own, keys)

        lo, hi = search(sees, own, torch.full_like(row, first_key), own + 1)
        return StepMask(context, cache, state.key_map.keys(rows, lo.cpu(), hi.cpu()))

    partition = Partition.undivided(len(rows), 1)
    with activate(ForwardContext(sharding, partition, Decoding(make_mask), embedding=embedding)):
        outputs = forward(**inputs)
    state.length += 1
    return outputs


def _only_rows(inputs: Inputs, rows: slice) -> Inputs:
    """Each of these arguments ends in `[batch or 1, tokens]`. The others describe the prompts' media."""
    names = [name for name in inputs if name.endswith(("input_ids", "attention_mask", "position_ids", "type_ids"))]
    per_row = [name for name in names if inputs[name] is not None and inputs[name].shape[-2] > 1]
    return inputs | {name: inputs[name][..., rows, :] for name in per_row}


class StepMask(KeyNumberMask[list[Block]]):
    def plan_for(self, index: CacheIndex) -> list[Block]:
        return plan_decoding(self.mask, index.own)

    def run(
        self, query: Tensor, k: Tensor, v: Tensor, plan: list[Block], scores: Scores, sinks: Tensor | None
    ) -> Tensor:
        group, kernel = self.cache.state.group, self.context.settings.kernel
        return decode(query[:, :, 0], k, v, plan, group, scores, sinks=sinks, kernel=kernel)[:, None]
