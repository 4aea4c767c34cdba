"""A recurrence over sharded tokens. An all-to-all gives each rank all tokens of some heads, and another undoes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from sp_train.comm.heads import Parts, Splits, heads_to_tokens, tokens_to_heads
from sp_train.layout.heads import split_heads
from sp_train.models.mixers.order import TokenOrder
from sp_train.profiling import stage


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

    # (keys, values and gates, each with a batch axis, then weights; the initial state or None; options)
    # -> the output, and the final state if there was an initial one
    run: Callable[..., tuple[Tensor, Tensor | None]]
    packing: Callable[[TokenOrder, torch.device], dict[str, Tensor]]  # the options that keep documents apart in a row
    chunk_size: int


def head_parts(values: Tensor, ranks: int) -> int:
    """The columns of a value never meet. So where ranks outnumber heads, each head is cut into so many."""
    heads, dim = values.shape[1:]
    return max(parts for parts in range(1, max(ranks // heads, 1) + 1) if dim % parts == 0)


def recur(
    kernel: Scan, operands: Operands, order: TokenOrder, before: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """This rank's output, in the shape of its values.

    A document starts on zeros, or on its entry of `before`, `[documents, heads, key dim, value dim]` with heads cut by
    `head_parts`, and only this rank's. If that is given, the same is returned for the documents' ends.
    """
    group, counts = order.group, order.placement.counts
    values, gates, weights = operands.values, operands.gates, operands.weights
    if (parts := head_parts(values, group.size)) > 1:
        values = values.unflatten(2, (parts, values.shape[2] // parts)).flatten(1, 2)
        gates = [gate.repeat_interleave(parts, 1) for gate in gates]
        weights = [weight.repeat_interleave(parts) for weight in weights]

    (shares,) = split_heads(values.shape[1], operands.keys[0].shape[1], group.size)
    mine = shares[group.rank]
    key_splits, splits = Splits(counts, [share.kv for share in shares]), Splits(counts, [share.q for share in shares])
    inputs = _to_heads([*((x, key_splits) for x in operands.keys), *((x, splits) for x in (values, *gates))], order)
    values = inputs[len(operands.keys)]
    if mine.expansion:
        inputs[: len(operands.keys)] = [x[:, mine.expansion] for x in inputs[: len(operands.keys)]]
    weights = [weight[mine.q_start : mine.q_end] for weight in weights]

    if not values.numel():  # nothing to compute, but this rank must take part in the backward of all that it was given
        output, ends = values + torch.stack([x.sum().to(values.dtype) for x in (*inputs, *weights)]).sum(), before
    else:
        with stage("kernel"):
            if before is None:
                output, ends = _from_zeros(kernel, inputs, weights, order), None
            else:
                output, ends = _from_states(kernel, inputs, weights, order, before)
    (output,) = heads_to_tokens([(order.by_rank.take(output), splits)], group)
    return output.reshape(operands.values.shape), ends


def zero_states(operands: Operands, order: TokenOrder, count: int) -> Tensor:
    """`count` of what `recur` takes for a document."""
    (_, heads, value_dim), (_, key_heads, key_dim) = operands.values.shape, operands.keys[0].shape
    parts = head_parts(operands.values, order.group.size)
    mine = split_heads(heads * parts, key_heads, order.group.size)[0][order.group.rank]
    return operands.values.new_zeros(count, len(mine.q), key_dim, value_dim // parts, dtype=torch.float32)


def _to_heads(parts: Parts, order: TokenOrder) -> list[Tensor]:
    """Each as `[all tokens in order, own heads, ...]`. One all-to-all for each dtype, since a decay may be fp32."""
    whole: dict[int, Tensor] = {}
    for dtype in dict.fromkeys(x.dtype for x, _ in parts):
        alike = {index: part for index, part in enumerate(parts) if part[0].dtype == dtype}
        whole.update(zip(alike, tokens_to_heads(list(alike.values()), order.group), strict=True))
    return [order.by_position.take(whole.pop(index)) for index in range(len(parts))]


def _from_zeros(kernel: Scan, inputs: list[Tensor], weights: list[Tensor], order: TokenOrder) -> Tensor:
    if inputs[0].is_meta:  # a rehearsal. Rows of two chunks take as much memory, with no long loop over the chunks
        length = 2 * kernel.chunk_size
        padded = (pad(x, (0, 0) * (x.ndim - 1) + (0, -len(x) % length)) if len(x) % length else x for x in inputs)
        rows = [x.unflatten(0, (-1, length)) for x in padded]
        return kernel.run([*rows, *weights], None)[0].flatten(0, 1)[: len(inputs[0])]
    packing = kernel.packing(order, inputs[0].device) if len(order.cu_seqlens) > 2 else {}
    try:
        return kernel.run([*(x[None] for x in inputs), *weights], None, **packing)[0].squeeze(0)
    except ValueError as error:  # how transformers says that it has no fast kernel here
        if "packed sequences" not in str(error):
            raise
    # PyTorch's form pads every row to whole chunks, so short documents get short chunks.
    outputs = [
        kernel.run([*batch, *weights], None, chunk_size=min(kernel.chunk_size, batch[0].shape[1]))[0]
        for batch in zip(*map(order.buckets.split, inputs), strict=True)
    ]
    return order.buckets.join(outputs)


def _from_states(
    kernel: Scan, inputs: list[Tensor], weights: list[Tensor], order: TokenOrder, before: Tensor
) -> tuple[Tensor, Tensor]:
    """One call for each prompt: Mamba's kernel takes only one state for a packed row."""
    documents = zip(*(x[None].split(order.cu_seqlens.diff().tolist(), 1) for x in inputs), strict=True)
    results = [kernel.run([*tensors, *weights], state[None]) for tensors, state in zip(documents, before, strict=True)]
    outputs, ends = zip(*results, strict=True)
    return torch.cat(outputs, 1).squeeze(0), torch.cat(ends)
