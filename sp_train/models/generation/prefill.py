"""The prompt's forward, in chunks that each attend to the cache so far.

A chunk is an ordinary sharded call on the whole prompt, in which the tokens of the other chunks count as padding. So
positions, masks and images are the whole prompt's, and the result does not depend on the chunks. A row that repeats
an earlier row's prompt counts as padding throughout, and later reads that row's keys.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import count, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sp_train.batch.partition import expected_masks, with_dummy_token, work_of
from sp_train.batch.unpadded import UnpaddedBatch
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.kernels import Scores
from sp_train.layout.placement import Placement, place
from sp_train.layout.plan import Plan, make_plan
from sp_train.layout.ranges import Ranges
from sp_train.layout.rows import Rows
from sp_train.models.context import ForwardContext, MaskFunction, Prefill, activate
from sp_train.models.forward import read_batch
from sp_train.models.generation.cache import ShardedCache
from sp_train.models.generation.index import CacheIndex, number
from sp_train.models.generation.masks import CacheMask
from sp_train.models.generation.mixers import hand_over_states
from sp_train.models.hooks.masks import read_ranges
from sp_train.models.sharding import Inputs, Sharding, accepts
from sp_train.models.step.placing import place_tokens
from sp_train.models.step.prefixes import repeated_rows
from sp_train.strategies.function import attend


def prefill(
    sharding: Sharding, forward: Callable[..., Any], inputs: Inputs, chunk: int | None, copies: int, in_step: bool
) -> Any:
    """Returns each row's last logits and a new cache. With `in_step`, all groups run equally many chunks."""
    # Without the positions, since a model with a cache does not read packing from them.
    whole = read_batch(sharding, inputs | {"cache": None, "position_ids": None})
    if not whole.real[:, -1].all():
        raise SequenceParallelError(
            "A row of the prompt ends in padding, and padding predicts nothing. Pad on the left: set "
            'padding_side="left" in the tokenizer.'
        )
    rows = repeated_rows(sharding, inputs, whole, copies)
    prompt = Prompt(sharding, whole, rows)
    chunks = math.ceil(len(prompt.unpadded) / chunk) if chunk else 1
    if in_step:
        chunks = _most(chunks, sharding.device)

    model = sharding.parts.model
    inputs = inputs | {"cache": prompt.cache} | ({"logits_to_keep": 1} if accepts(model, "logits_to_keep") else {})
    logits = states = None
    sees_ahead = getattr(sharding.parts.decoder.config, "use_bidirectional_attention", None) == "vision"
    token_types = inputs.get("mm_token_type_ids" if sees_ahead else "token_type_ids")
    for start, end in pairwise(_chunk_edges(prompt.unpadded, chunks, token_types)):
        with activate(prompt.begin_chunk(start, end)):
            outputs = forward(**inputs)
        new = outputs.logits[:, -1:][rows]
        ended_before = (prompt.unpadded.cu_seqlens[1:] <= start)[prompt.document].to(new.device)
        logits = new if logits is None else torch.where(ended_before[:, None, None], logits, new)
        if parts := outputs.get("hidden_states"):  # zeros outside the chunk
            states = parts if states is None else tuple(map(torch.add, states, parts))
    state = prompt.cache.state
    state.length, state.prompt_length, state.prompt_rows = whole.shape[1], whole.shape[1], rows
    hand_over_states(sharding, prompt.carried, prompt.cache)
    states = states and tuple(layer[rows] for layer in states)
    return type(outputs)(**{**outputs, "logits": logits, "hidden_states": states, "cache": prompt.cache})


class Prompt:
    """What the chunks of one prompt share. `rows` has, for each row, the first with the same prompt."""

    def __init__(self, sharding: Sharding, whole: UnpaddedBatch, rows: Tensor) -> None:
        config, tokens = sharding.parts.decoder.config, whole.shape[1]
        distinct, self.document = rows.unique(return_inverse=True)  # of each row, among those that are run
        self.sharding = sharding
        self.unpadded = whole.only(torch.isin(whole.flat_index // tokens, distinct).nonzero().flatten())
        self.partition = place_tokens(sharding, self.unpadded)
        self.cache = ShardedCache(config, sharding.group)
        self.keys = number(self.unpadded.flat_index // tokens, self.unpadded.flat_index % tokens)
        self.work = work_of(expected_masks(self.unpadded, config))
        self.carried: dict[nn.Module, object] = {}
        self.masks: list[Ranges] = []  # in the order in which the model asks for them

    def begin_chunk(self, start: int, end: int) -> ForwardContext:
        """The context for the real tokens from `start` to `end`. The cache is told to expect their keys."""
        unpadded, partition, turns = self.unpadded, self.partition, count()
        if end - start < len(unpadded):
            placement = place(self.work[start:end], partition.layout)
            partition = replace(partition, unpadded=unpadded.only(torch.arange(start, end)), placement=placement)

        firsts, ends = unpadded.cu_seqlens[:-1], unpadded.cu_seqlens[1:]
        next_columns = unpadded.flat_index[firsts.clamp(min=end).minimum(ends - 1)] % unpadded.shape[1] + (ends <= end)
        arriving, own = [self.keys[start + own] for own in partition.placement.owned], torch.arange(len(partition.own))
        self.cache.expect(arriving, Rows(own), next_columns[self.document], spread=end == len(unpadded))

        def make_mask(context: ForwardContext, sees: MaskFunction, first_key: int, device: torch.device) -> ChunkMask:
            if (turn := next(turns)) == len(self.masks):
                self.masks.append(read_ranges(sees, unpadded, device))
            mask = self.masks[turn][start:end]
            if bool((mask.hi > end).any()):
                raise UnsupportedModelError(
                    "The model's mask lets a token see beyond the end of its prefill chunk. Unset prefill_chunk."
                )
            return ChunkMask(context, self.cache, Ranges(self.keys[mask.lo], self.keys[mask.hi - 1] + 1))

        return ForwardContext(self.sharding, partition, Prefill(make_mask, self.carried))


class ChunkMask(CacheMask[Plan]):
    def plan_for(self, index: CacheIndex) -> Plan:
        partition, group = self.context.partition, self.context.partition.group
        keys = Placement(index.held)
        return make_plan(self.mask, partition.placement, keys, partition.layout, group.rank, group.nodes)

    def run(self, query: Tensor, k: Tensor, v: Tensor, plan: Plan, scores: Scores, sinks: Tensor | None) -> Tensor:
        partition, kernel = self.context.partition, self.context.settings.kernel
        q = query[0].transpose(0, 1)[: len(partition.own)]
        return with_dummy_token(attend(q, k, v, plan, partition.group, scores, sinks=sinks, kernel=kernel))[None]


def _chunk_edges(unpadded: UnpaddedBatch, chunks: int, token_types: Tensor | None) -> list[int]:
    """Nearly equal chunks, of which some may be empty."""
    joined = unpadded.flat_index.diff() > 1  # a recurrent layer's state runs on through padding inside a row
    if token_types is not None and tuple(token_types.shape) == unpadded.shape:
        types = token_types.cpu().flatten()[unpadded.flat_index]
        image = (types == 1) | (types == 2)  # or a video's frame, whose tokens see each other
        joined |= image[:-1] & image[1:]
    allowed = torch.cat([(~joined).nonzero().flatten() + 1, unpadded.cu_seqlens]).unique()
    even = torch.arange(chunks + 1) * len(unpadded) // chunks
    return allowed[torch.searchsorted(allowed, even, right=True) - 1].tolist()


def _most(chunks: int, device: torch.device) -> int:
    most = torch.tensor([chunks], dtype=torch.int32, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)
