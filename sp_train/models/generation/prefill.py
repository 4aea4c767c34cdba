"""The prompt's forward, in chunks that each attend to the cache so far.

A chunk is an ordinary sharded call on the whole prompt, in which the tokens of the other chunks count as padding. So
positions, masks and images are the whole prompt's, and the result does not depend on the chunks.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import count, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sp_train.batch.partition import Partition, expected_masks
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.comm.device import current_device
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.kernels import Scores
from sp_train.layout.placement import Placement, place
from sp_train.layout.plan import Plan, make_plan
from sp_train.layout.ranges import Ranges
from sp_train.layout.rows import Rows
from sp_train.models.attention import with_dummy_token
from sp_train.models.context import ForwardContext, activate
from sp_train.models.generation.cache import ShardedCache
from sp_train.models.generation.index import CacheIndex, number
from sp_train.models.generation.masks import CacheMask
from sp_train.models.generation.recurrent import hand_over_states
from sp_train.models.masks import MaskFunction, read_ranges
from sp_train.models.sharding import Sharding, accepts
from sp_train.strategies.function import attend


def prefill(
    sharding: Sharding, forward: Callable[..., Any], inputs: dict[str, Any], chunk: int | None, in_step: bool
) -> Any:
    """Returns each row's last logits and a new cache. With `in_step`, all groups run equally many chunks."""
    # Without the positions, since a model with a cache does not read packing from them.
    with sharding.context(inputs | {"cache": None, "position_ids": None}) as whole:
        prompt = Prompt(sharding, whole.partition)
    chunks = -(-len(prompt.unpadded) // chunk) if chunk else 1
    borders = _borders(prompt.unpadded, _most(chunks) if in_step else chunks, inputs.get("token_type_ids"))

    model = sharding.parts.model
    inputs = inputs | {"cache": prompt.cache} | ({"logits_to_keep": 1} if accepts(model, "logits_to_keep") else {})
    logits = states = None
    for start, end in pairwise(borders):
        with activate(prompt.begin_chunk(start, end)):
            outputs = forward(**inputs)
        new = outputs.logits[:, -1:]
        ended_before = (prompt.unpadded.cu_seqlens[1:] <= start).to(new.device)
        logits = new if logits is None else torch.where(ended_before[:, None, None], logits, new)
        if parts := outputs.get("hidden_states"):  # zeros outside the chunk
            states = parts if states is None else tuple(map(torch.add, states, parts))
    hand_over_states(sharding, prompt.states, prompt.cache)
    prompt.cache.progress.length = prompt.unpadded.shape[1]
    return type(outputs)(**{**outputs, "logits": logits, "hidden_states": states, "cache": prompt.cache})


class Prompt:
    """What the chunks of one prompt share."""

    def __init__(self, sharding: Sharding, partition: Partition) -> None:
        self.sharding, self.partition, self.unpadded = sharding, partition, partition.unpadded
        if not self.unpadded.real[:, -1].all():
            raise SequenceParallelError(
                "A row of the prompt ends in padding, and padding predicts nothing. Pad on the left: set "
                'padding_side="left" in the tokenizer.'
            )
        config, tokens = sharding.parts.decoder.config, self.unpadded.shape[1]
        self.cache = ShardedCache(config, partition.group)
        self.keys = number(self.unpadded.flat_index // tokens, self.unpadded.flat_index % tokens)
        self.work = torch.stack([share * mask.work.double() for mask, share in expected_masks(self.unpadded, config)])
        self.states: dict[Any, Any] = {}
        self.masks: list[Ranges] = []  # in the order in which the model asks for them

    def begin_chunk(self, start: int, end: int) -> ForwardContext:
        """The call for the stream's tokens from `start` to `end`. The cache is told to expect their keys."""
        unpadded, partition, turns = self.unpadded, self.partition, count()
        if end - start < len(unpadded):
            part = UnpaddedBatch(
                unpadded.shape, unpadded.flat_index[start:end], (unpadded.cu_seqlens.clamp(start, end) - start).unique()
            )
            partition = replace(
                partition, unpadded=part, placement=place(self.work[:, start:end].sum(0), partition.layout)
            )

        firsts, ends = unpadded.cu_seqlens[:-1], unpadded.cu_seqlens[1:]
        next_columns = unpadded.flat_index[firsts.clamp(min=end).minimum(ends - 1)] % unpadded.shape[1] + (ends <= end)
        arriving = [self.keys[start + own] for own in partition.placement.owned]
        self.cache.expect(
            arriving, Rows(torch.arange(len(partition.own))), next_columns, deal_anew=end == len(unpadded)
        )

        def make_mask(mask_function: MaskFunction, first_key: int, device: torch.device) -> ChunkMask:
            if (turn := next(turns)) == len(self.masks):
                self.masks.append(read_ranges(mask_function, unpadded, device))
            mask = self.masks[turn][start:end]
            if bool((mask.hi > end).any()):
                raise UnsupportedModelError(
                    "The model's mask lets a token see beyond the end of its prefill chunk. Unset prefill_chunk."
                )
            return ChunkMask(context, self.cache, Ranges(self.keys[mask.lo], self.keys[mask.hi - 1] + 1))

        context = ForwardContext(
            self.sharding, partition, self.sharding.settings, cached_mask=make_mask, states=self.states
        )
        return context


class ChunkMask(CacheMask[Plan]):
    def plan_for(self, index: CacheIndex) -> Plan:
        partition = self.context.partition
        return make_plan(
            self.ranges, partition.placement, Placement(index.held), partition.layout, partition.group.rank
        )

    def run(self, query: Tensor, k: Tensor, v: Tensor, plan: Plan, scores: Scores, sinks: Tensor | None) -> Tensor:
        partition, kernel = self.context.partition, self.context.settings.kernel
        q = query[0].transpose(0, 1)[: len(partition.own)]
        return with_dummy_token(attend(q, k, v, plan, partition.group, scores, sinks=sinks, kernel=kernel))[None]


def _borders(unpadded: UnpaddedBatch, chunks: int, token_types: Tensor | None) -> list[int]:
    """Nearly equal chunks, of which some may be empty."""
    joined = unpadded.flat_index.diff() > 1  # a recurrent layer's state runs on through padding inside a row
    if token_types is not None and tuple(token_types.shape) == unpadded.shape:
        image = token_types.cpu().flatten()[unpadded.flat_index] == 1  # whose tokens see each other
        joined |= image[:-1] & image[1:]
    allowed = torch.cat([(~joined).nonzero().flatten() + 1, unpadded.cu_seqlens]).unique()
    even = torch.arange(chunks + 1) * len(unpadded) // chunks
    return allowed[torch.searchsorted(allowed, even, right=True) - 1].tolist()


def _most(chunks: int) -> int:
    most = torch.tensor([chunks], dtype=torch.int32, device=current_device())
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)
