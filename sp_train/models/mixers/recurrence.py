"""A recurrence over sharded tokens. An all-to-all gives each rank all tokens of some heads, and another undoes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sp_train.batch.order import TokenOrder
from sp_train.comm.heads import Parts, Splits, heads_to_tokens, tokens_to_heads
from sp_train.layout.heads import Heads, split_heads
from sp_train.layout.rows import Rows
from sp_train.models.mixers.limits import most_chunks
from sp_train.models.mixers.schedule import Level, Segment, plan_schedule
from sp_train.profiling import stage

States = dict[int, Tensor]  # [this rank's heads, key dim, value dim / head_parts], by the slot after which each stands


@dataclass(frozen=True)
class Operands:
    """A recurrence keeps a `[key dim, value dim]` state for each head. Several heads may share their keys."""

    keys: Sequence[Tensor]  # each [tokens, key heads, key dim]: q and k, or Mamba's B and C
    values: Tensor  # [tokens, heads, value dim]
    gates: Sequence[Tensor]  # each [tokens, heads] or [tokens, heads, key dim]
    weights: Sequence[Tensor] = ()  # each [heads]


@dataclass(frozen=True)
class Scan:
    """A model's own kernel for its recurrence."""

    # (keys, values and gates, each with a batch axis, then weights; the initial states or None; whether the final
    # states are wanted; options) -> the output, and the final states or None
    run: Callable[..., tuple[Tensor, Tensor | None]]
    # The options that keep a level's segments apart within one row, or None if the kernel has none for this level.
    packing: Callable[[Level, torch.device], dict[str, Tensor] | None]
    chunk_size: int


def head_parts(values: Tensor, ranks: int) -> int:
    """The columns of a value do not affect each other. Where ranks outnumber heads, a head is cut into so many."""
    heads, dim = values.shape[1:]
    return max(parts for parts in range(1, max(ranks // heads, 1) + 1) if dim % parts == 0)


def recur(kernel: Scan, operands: Operands, order: TokenOrder, earlier: States) -> tuple[Tensor, States]:
    """This rank's output, in the shape of its values. In a prompt, also the states for the next chunk's `earlier`."""
    group, counts = order.group, order.placement.counts
    values, gates, weights = operands.values, operands.gates, operands.weights
    if (parts := head_parts(values, group.size)) > 1:
        values = values.unflatten(2, (parts, values.shape[2] // parts)).flatten(1, 2)
        gates = [gate.repeat_interleave(parts, 1) for gate in gates]
        weights = [weight.repeat_interleave(parts) for weight in weights]

    (shares,) = split_heads(values.shape[1], operands.keys[0].shape[1], group.size)
    mine, key_count = shares[group.rank], len(operands.keys)
    key_splits, splits = Splits(counts, [share.kv for share in shares]), Splits(counts, [share.q for share in shares])
    inputs = _to_heads([*((x, key_splits) for x in operands.keys), *((x, splits) for x in (values, *gates))], order)
    if mine.expansion:
        inputs[:key_count] = [x.index_select(1, _key_heads(mine).on(x.device)) for x in inputs[:key_count]]
    weights = [weight[mine.q_start : mine.q_end] for weight in weights]

    keys, values = inputs[0], inputs[key_count]
    if not values.numel():  # nothing to compute, but this rank must take part in the backward of all that it was given
        output = values + torch.stack([x.sum().to(values.dtype) for x in (*inputs, *weights)]).sum()
        no_heads = values.new_zeros(0, keys.shape[2], values.shape[2], dtype=torch.float32)
        states = earlier if mine.q else dict.fromkeys(order.forest.ends.tolist(), no_heads)
    else:
        limit = most_chunks(inputs, keys, values, kernel.chunk_size)
        del keys, values  # so that each input is freed once it is sorted
        with stage("kernel"):
            output, states = _Run(kernel, weights, dict(earlier)).all_levels(inputs, order, limit)
    (output,) = heads_to_tokens([(output, splits)], group)
    return output.reshape(operands.values.shape), states


@cache
def _key_heads(heads: Heads) -> Rows:
    return Rows(torch.tensor(heads.expansion, device="cpu"))


def _to_heads(parts: Parts, order: TokenOrder) -> list[Tensor]:
    """Each as `[all ranks' tokens, own heads, ...]`. One all-to-all for each dtype, since a decay may be fp32."""
    whole: dict[int, Tensor] = {}
    for dtype in dict.fromkeys(x.dtype for x, _ in parts):
        alike = {index: part for index, part in enumerate(parts) if part[0].dtype == dtype}
        whole.update(zip(alike, tokens_to_heads(list(alike.values()), order.group), strict=True))
    return [whole[index] for index in range(len(parts))]


@dataclass
class _Run:
    """One layer's way through a schedule. Autograd sums the gradients of a state that several branches start from."""

    kernel: Scan
    weights: list[Tensor]
    states: States
    is_fast: bool = True  # until transformers says that it only has its PyTorch function

    def all_levels(self, inputs: list[Tensor], order: TokenOrder, limit: int) -> tuple[Tensor, States]:
        """It empties `inputs`. They, and the output, have the ranks' rows end to end."""
        schedule = order.planned(plan_schedule, self.kernel.chunk_size, limit)
        tensors = [schedule.from_ranks.take(inputs.pop(0)) for _ in range(len(inputs))]
        if tensors[0].is_meta:
            output = self._rehearse(tensors)
        elif len(schedule.levels) == 1:
            output = self._level(schedule.levels[0], tensors)
        else:
            parts = zip(*(x.split(schedule.sizes) for x in tensors), strict=True)
            output = torch.cat(list(map(self._level, schedule.levels, parts)))
        return schedule.to_ranks.take(output), {slot: self.states[slot] for slot in schedule.tips}

    def _level(self, level: Level, tensors: Sequence[Tensor]) -> Tensor:
        if self.is_fast or len(level.segments) == 1:
            packing = {} if len(level.segments) == 1 else self.kernel.packing(level, tensors[0].device)
            try:
                if packing is not None:
                    return self._call(level.segments, [x[None] for x in tensors], level.needs_ends, packing).squeeze(0)
            except ValueError as error:
                if "packed sequences" not in str(error):
                    raise
                self.is_fast = False
        buckets, outputs = level.buckets, []
        for segments, length, *batch in zip(
            buckets.segments, buckets.lengths, *map(buckets.split, tensors), strict=True
        ):
            # The PyTorch function pads every row to whole chunks, so short rows get short chunks.
            options = {} if self.is_fast else {"chunk_size": min(self.kernel.chunk_size, length)}
            outputs.append(self._call(segments, batch, level.needs_ends, options))
        return buckets.join(outputs)

    def _call(
        self, segments: list[Segment], tensors: list[Tensor], needs_ends: bool, options: dict[str, Any]
    ) -> Tensor:
        initial = torch.stack([self.states[each.parent] for each in segments]) if segments[0].parent >= 0 else None
        output, ends = self.kernel.run([*tensors, *self.weights], initial, needs_ends, **options)
        if ends is not None:
            self.states.update(zip((each.last for each in segments), ends.float().unbind(), strict=True))
        return output

    def _rehearse(self, tensors: list[Tensor]) -> Tensor:
        """Rows of two chunks take as much memory as one long row, with no long loop over the chunks."""
        length, tokens = 2 * self.kernel.chunk_size, len(tensors[0])
        padded = (pad(x, (0, 0) * (x.ndim - 1) + (0, -tokens % length)) if tokens % length else x for x in tensors)
        rows = [x.unflatten(0, (-1, length)) for x in padded]
        return self.kernel.run([*rows, *self.weights], None, False)[0].flatten(0, 1)[:tokens]
