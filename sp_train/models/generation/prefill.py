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

from sp_train.batch.partition import Cut, expected_masks
from sp_train.batch.unpadded import Stream
from sp_train.comm.device import current_device
from sp_train.errors import SequenceParallelError, UnsupportedModelError
from sp_train.kernels import Scores
from sp_train.layout.placement import Placement, place
from sp_train.layout.plan import Plan, make_plan
from sp_train.layout.ranges import Ranges
from sp_train.layout.rows import Rows
from sp_train.models.attention import with_filler
from sp_train.models.context import Call, activate
from sp_train.models.generation.cache import ShardedCache
from sp_train.models.generation.index import Ledger, number
from sp_train.models.generation.masks import LedgerMask
from sp_train.models.generation.recurrent import hand_over_states
from sp_train.models.masks import MaskFunction, read_ranges
from sp_train.models.sharding import Sharding, accepts
from sp_train.strategies.function import attend


def prefill(
    sharding: Sharding, forward: Callable[..., Any], inputs: dict[str, Any], chunk: int | None, in_step: bool
) -> Any:
    """Returns each row's last logits and a new cache. With `in_step`, all groups run equally many chunks."""
    # Without the positions, since a model with a cache does not read packing from them.
    with sharding.call(inputs | {"cache": None, "position_ids": None}) as whole:
        prompt = Prompt(sharding, whole.cut)
    chunks = -(-len(prompt.stream) // chunk) if chunk else 1
    borders = _borders(prompt.stream, _most(chunks) if in_step else chunks, inputs.get("token_type_ids"))

    model = sharding.anatomy.model
    inputs = inputs | {"cache": prompt.cache} | ({"logits_to_keep": 1} if accepts(model, "logits_to_keep") else {})
    logits = states = None
    for start, end in pairwise(borders):
        with activate(prompt.begin_chunk(start, end)):
            outputs = forward(**inputs)
        new = outputs.logits[:, -1:]
        ended_before = (prompt.stream.borders[1:] <= start).to(new.device)
        logits = new if logits is None else torch.where(ended_before[:, None, None], logits, new)
        if parts := outputs.get("hidden_states"):  # zeros outside the chunk
            states = parts if states is None else tuple(map(torch.add, states, parts))
    hand_over_states(sharding, prompt.states, prompt.cache)
    prompt.cache.progress.length = prompt.stream.shape[1]
    return type(outputs)(**{**outputs, "logits": logits, "hidden_states": states, "cache": prompt.cache})


class Prompt:
    """What the chunks of one prompt share."""

    def __init__(self, sharding: Sharding, cut: Cut) -> None:
        self.sharding, self.cut, self.stream = sharding, cut, cut.stream
        if not self.stream.real[:, -1].all():
            raise SequenceParallelError(
                "A row of the prompt ends in padding, and padding predicts nothing. Pad on the left: set "
                'padding_side="left" in the tokenizer.'
            )
        config, tokens = sharding.anatomy.decoder.config, self.stream.shape[1]
        self.cache = ShardedCache(config, cut.group)
        self.keys = number(self.stream.slots // tokens, self.stream.slots % tokens)
        self.work = torch.stack([share * mask.work.double() for mask, share in expected_masks(self.stream, config)])
        self.states: dict[Any, Any] = {}
        self.masks: list[Ranges] = []  # in the order in which the model asks for them

    def begin_chunk(self, start: int, end: int) -> Call:
        """The call for the stream's tokens from `start` to `end`. The cache is told to expect their keys."""
        stream, cut, turns = self.stream, self.cut, count()
        if end - start < len(stream):
            part = Stream(stream.shape, stream.slots[start:end], (stream.borders.clamp(start, end) - start).unique())
            cut = replace(cut, stream=part, placement=place(self.work[:, start:end].sum(0), cut.layout))

        firsts, ends = stream.borders[:-1], stream.borders[1:]
        next_columns = stream.slots[firsts.clamp(min=end).minimum(ends - 1)] % stream.shape[1] + (ends <= end)
        arriving = [self.keys[start + own] for own in cut.placement.owned]
        self.cache.expect(arriving, Rows(torch.arange(len(cut.own))), next_columns, deal_anew=end == len(stream))

        def make_mask(mask_function: MaskFunction, first_key: int, device: torch.device) -> ChunkMask:
            if (turn := next(turns)) == len(self.masks):
                self.masks.append(read_ranges(mask_function, stream, device))
            mask = self.masks[turn][start:end]
            if bool((mask.hi > end).any()):
                raise UnsupportedModelError(
                    "The model's mask lets a token see beyond the end of its prefill chunk. Unset prefill_chunk."
                )
            return ChunkMask(call, self.cache, Ranges(self.keys[mask.lo], self.keys[mask.hi - 1] + 1))

        call = Call(self.sharding, cut, self.sharding.settings, cached_mask=make_mask, states=self.states)
        return call


class ChunkMask(LedgerMask[Plan]):
    def plan_for(self, ledger: Ledger) -> Plan:
        cut = self.call.cut
        return make_plan(self.ranges, cut.placement, Placement(ledger.held), cut.layout, cut.group.rank)

    def run(self, query: Tensor, k: Tensor, v: Tensor, plan: Plan, scores: Scores, sinks: Tensor | None) -> Tensor:
        cut, kernel = self.call.cut, self.call.settings.kernel
        q = query[0].transpose(0, 1)[: len(cut.own)]
        return with_filler(attend(q, k, v, plan, cut.group, scores, sinks=sinks, kernel=kernel))[None]


def _borders(stream: Stream, chunks: int, token_types: Tensor | None) -> list[int]:
    """Nearly equal chunks, of which some may be empty."""
    joined = stream.slots.diff() > 1  # a recurrent layer's state runs on through padding inside a row
    if token_types is not None and tuple(token_types.shape) == stream.shape:
        image = token_types.cpu().flatten()[stream.slots] == 1  # whose tokens see each other
        joined |= image[:-1] & image[1:]
    allowed = torch.cat([(~joined).nonzero().flatten() + 1, stream.borders]).unique()
    even = torch.arange(chunks + 1) * len(stream) // chunks
    return allowed[torch.searchsorted(allowed, even, right=True) - 1].tolist()


def _most(chunks: int) -> int:
    most = torch.tensor([chunks], dtype=torch.int32, device=current_device())
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)
