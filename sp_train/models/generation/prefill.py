"""The prompts' forward, in chunks that each attend to the cache so far.

A chunk is an ordinary sharded call on the whole batch, in which the tokens of the other chunks count as padding. So
positions, masks and images are the whole batch's, and the result does not depend on the chunks. A token that an earlier
row also has counts as padding throughout, and its row reads that earlier row's key.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sp_train.batch.partition import expected_masks, with_dummy_token, work_of
from sp_train.batch.paths import Paths
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.kernels import Scores
from sp_train.layout.placement import Placement, place
from sp_train.layout.plan import Plan, make_plan
from sp_train.layout.ranges import Ranges
from sp_train.layout.rows import Rows
from sp_train.models.context import ForwardContext, MaskFunction, Prefill, activate
from sp_train.models.forward import read_batch
from sp_train.models.generation.cache import ShardedCache
from sp_train.models.generation.index import CacheIndex
from sp_train.models.generation.masks import KeyNumberMask
from sp_train.models.generation.mixers import hand_over_states
from sp_train.models.generation.prompts import Prompts
from sp_train.models.generation.scoring import Scoring
from sp_train.models.hooks.masks import read_ranges
from sp_train.models.sharding import Inputs, Sharding, accepts
from sp_train.models.step.placing import place_tokens
from sp_train.strategies.function import attend


@dataclass(frozen=True)
class Chunking:
    tokens: int | None  # in a chunk, over all rows; None for one chunk
    lockstep: bool  # whether all groups must run equally many chunks


def prefill(
    sharding: Sharding,
    forward: Callable[..., Any],
    inputs: Inputs,
    chunking: Chunking,
    copies: int,
    scoring: Scoring | None,
) -> Any:
    """Returns each row's last logits and a new cache. Each run of `copies` rows is known to have one prompt."""
    # Without the positions, since a model with a cache does not read packing from them.
    whole = read_batch(sharding, inputs | {"cache": None, "position_ids": None})
    if not whole.real[:, -1].all():
        raise SequenceParallelError(
            "A row of the prompt ends in padding, and padding predicts nothing. Pad on the left: set "
            'padding_side="left" in the tokenizer.'
        )
    scored_from = scoring.first_columns if scoring else torch.empty(0, dtype=torch.int64)
    prompts = Prompts.of(sharding, inputs, whole, copies, scored_from)
    chunks = Chunks(sharding, prompts, chunking, inputs)
    inputs = inputs | {"cache": chunks.cache}
    if accepts(sharding.parts.model, "logits_to_keep"):
        inputs["logits_to_keep"] = 1

    batch, length = whole.shape
    first_scored = int(torch.searchsorted(prompts.run.flat_index, (batch - len(scored_from)) * length))
    logits = states = None
    for start, end in chunks.between(0, first_scored):
        with activate(chunks.begin(start, end)):
            outputs = forward(**inputs)
        new = outputs.logits[:, -1:][prompts.originals]
        ended_before = (prompts.next_columns(start) == length).to(new.device)
        logits = new if logits is None else torch.where(ended_before[:, None, None], logits, new)
        if parts := outputs.get("hidden_states"):  # zeros outside the chunk
            states = parts if states is None else tuple(map(torch.add, states, parts))
    if scoring:
        for start, end in chunks.between(first_scored, len(prompts.run)):
            context = chunks.begin(start, end)
            with activate(context):
                scoring.add(forward, inputs, context.partition.unpadded.real)

    chunks.cache.state.length = length
    hand_over_states(sharding, chunks.carried, chunks.cache)
    states = states and tuple(map(prompts.fill_shared, states))
    return type(outputs)(**{**outputs, "logits": logits, "hidden_states": states, "cache": chunks.cache})


class Chunks:
    """Cuts the tokens that are run into chunks, and holds what those have in common."""

    def __init__(self, sharding: Sharding, prompts: Prompts, chunking: Chunking, inputs: Inputs) -> None:
        config = sharding.parts.decoder.config
        self.sharding, self.prompts, self.chunking = sharding, prompts, chunking
        self.cache = ShardedCache(config, sharding.group, prompts.key_map)
        self.carried: dict[Any, object] = {Paths: Paths(prompts.whole, prompts.token, prompts.position)}
        self.partition = place_tokens(sharding, prompts.distinct, prompts.tree)  # for its layout
        self.work = work_of(expected_masks(prompts.distinct, config))[prompts.in_distinct]
        self.masks: list[Ranges] = []  # over the distinct rows, in the order in which the model asks for them
        self.borders = _allowed_borders(prompts, config, inputs)

    def between(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Nearly equal chunks of these positions. There is at least one, and some may be empty."""
        number = max(math.ceil((end - start) / self.chunking.tokens), 1) if self.chunking.tokens else 1
        if self.chunking.lockstep:
            number = _max_over_ranks(number, self.sharding.device)
        even = start + torch.arange(number + 1) * (end - start) // number
        return pairwise(self.borders[torch.searchsorted(self.borders, even, right=True) - 1].tolist())

    def begin(self, start: int, end: int) -> ForwardContext:
        """The context for the positions from `start` to `end`. The cache is told to expect their keys."""
        prompts, turns = self.prompts, count()
        placement = place(self.work[start:end], self.partition.layout)
        tokens = prompts.run.only(torch.arange(start, end))
        partition = replace(self.partition, unpadded=tokens, placement=placement, tree=None)
        arriving, own = [prompts.keys[start + own] for own in placement.owned], torch.arange(len(partition.own))
        self.cache.expect(arriving, Rows(own), prompts.next_columns(end), spread=end == len(prompts.run))

        def make_mask(context: ForwardContext, sees: MaskFunction, first_key: int, device: torch.device) -> ChunkMask:
            if (turn := next(turns)) == len(self.masks):
                self.masks.append(read_ranges(sees, prompts.distinct, device))
                if prompts.tree:
                    prompts.tree.check(self.masks[turn])
            queries = prompts.in_distinct[start:end]
            if end > start and bool((self.masks[turn].hi[queries] > queries[-1] + 1).any()):
                raise UnsupportedModelError(
                    "The model's mask lets a token see beyond the end of its prefill chunk. Unset prefill_chunk."
                )
            return ChunkMask(context, self.cache, prompts.mask(self.masks[turn], slice(start, end)))

        return ForwardContext(self.sharding, partition, Prefill(make_mask, self.carried))


class ChunkMask(KeyNumberMask[Plan]):
    def plan_for(self, index: CacheIndex) -> Plan:
        partition, group = self.context.partition, self.context.partition.group
        keys = Placement(index.held)
        return make_plan(self.mask, partition.placement, keys, partition.layout, group.rank, group.nodes)

    def run(self, query: Tensor, k: Tensor, v: Tensor, plan: Plan, scores: Scores, sinks: Tensor | None) -> Tensor:
        partition, kernel = self.context.partition, self.context.settings.kernel
        q = query[0].transpose(0, 1)[: len(partition.own)]
        return with_dummy_token(attend(q, k, v, plan, partition.group, scores, sinks=sinks, kernel=kernel))[None]


def _allowed_borders(prompts: Prompts, config: Any, inputs: Inputs) -> Tensor:
    """The positions at which a chunk may begin or end."""
    run = prompts.run
    joined = torch.zeros(len(run) - 1, dtype=torch.bool)
    sees_ahead = getattr(config, "use_bidirectional_attention", None) == "vision"
    token_types = inputs.get("mm_token_type_ids" if sees_ahead else "token_type_ids")
    if token_types is not None and tuple(token_types.shape) == run.shape:
        types = run.pick(token_types)
        image = (types == 1) | (types == 2)  # or a video's frame, whose tokens see each other
        joined = image[:-1] & image[1:]
    return torch.cat([(~joined).nonzero().flatten() + 1, run.cu_seqlens]).unique()


def _max_over_ranks(number: int, device: torch.device) -> int:
    most = torch.tensor([number], dtype=torch.int32, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)
