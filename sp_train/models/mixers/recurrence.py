"""The gated delta rule over sharded tokens: the whole group trades tokens for heads, and back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sp_train.comm.collectives import all_to_all
from sp_train.layout.heads import split_heads
from sp_train.models.mixers.order import TokenOrder

# (q, k, v, g=, beta=, initial_state=, output_final_state=, cu_seqlens=) -> (out, the final state or None)
Rule = Callable[..., tuple[Tensor, Tensor | None]]


def recur(
    rule: Rule, inputs: Sequence[Tensor], order: TokenOrder, before: Tensor | None = None, carry: bool = False
) -> tuple[Tensor, Tensor | None]:
    """From this rank's q, k, v `[tokens, heads, dim]` and g, beta `[tokens, heads]` to its `[tokens, heads, dim]`.

    A document starts on zeros, or on its batch row's entry of `before`, `[batch, this rank's heads, key, value]`.
    With `carry`, the same is returned for the documents' ends.
    """
    q, k, v, g, beta = inputs
    group, (heads, dim) = order.group, v.shape[1:]
    # The columns of a value never meet. So where ranks outnumber heads, each head is cut into narrower ones.
    parts = max(n for n in range(1, max(group.size // heads, 1) + 1) if dim % n == 0)
    values = v.reshape(len(v), heads * parts, dim // parts)
    gates = torch.stack([g, beta.to(g.dtype)], -1).repeat_interleave(parts, 1)  # g is fp32 in any model

    (shares,) = split_heads(heads * parts, k.shape[1], group.size)
    mine, key_heads, value_heads = shares[group.rank], [s.kv for s in shares], [s.q for s in shares]
    q, k = (_to_heads(x, key_heads, order) for x in (q, k))
    values, gates = (_to_heads(x, value_heads, order) for x in (values, gates))
    if mine.expansion:
        q, k = q[:, mine.expansion], k[:, mine.expansion]

    if carry and before is None:
        before = g.new_zeros(order.batch, len(mine.q), k.shape[2], values.shape[2])
    if values.numel():
        rows = None if before is None else order.rows.to(before.device)
        traded = [q, k, values, gates[..., 0].contiguous(), gates[..., 1].to(beta.dtype).contiguous()]
        out, ends = _by_document(rule, traded, order.borders, None if before is None else before[rows], carry)
        if before is not None and rows is not None and ends is not None:
            before = before.index_copy(0, rows, ends.to(before.dtype))
    else:  # nothing to compute, but this rank must still take part in the backward of each trade
        out = values + (q.sum() + k.sum() + gates.sum()).to(values.dtype)
    return _to_tokens(out, value_heads, order).reshape(v.shape), before if carry else None


def _by_document(
    rule: Rule, inputs: list[Tensor], borders: Tensor, before: Tensor | None, carry: bool
) -> tuple[Tensor, Tensor | None]:
    def run(tensors: Sequence[Tensor], state: Tensor | None, **packing: Tensor) -> tuple[Tensor, Tensor | None]:
        q, k, v, g, beta = (x[None] for x in tensors)
        out, end = rule(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=carry, **packing)
        return out[0], end

    if len(borders) == 2:
        return run(inputs, before)
    try:
        return run(inputs, before, cu_seqlens=borders.to(inputs[0].device, non_blocking=True))
    except ValueError as error:  # how transformers says that it has no fast kernel here
        if "packed sequences" not in str(error):
            raise
    documents = zip(*(x.split(borders.diff().tolist()) for x in inputs), strict=True)
    results = [run(tensors, None if before is None else before[d : d + 1]) for d, tensors in enumerate(documents)]
    outs, ends = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(ends) if carry else None


def _to_heads(local: Tensor, heads: Sequence[range], order: TokenOrder) -> Tensor:
    """From `[own tokens, all heads, dim]` to `[all tokens in order, own heads, dim]`."""
    counts, mine = order.placement.counts, len(heads[order.group.rank])
    sent = torch.cat([local[:, share.start : share.stop].flatten(0, 1) for share in heads])
    received = all_to_all(sent, [len(local) * len(s) for s in heads], [n * mine for n in counts], order.group)
    return order.by_time.take(received.view(sum(counts), mine, local.shape[2]))


def _to_tokens(whole: Tensor, heads: Sequence[range], order: TokenOrder) -> Tensor:
    """The way back, for heads that no two ranks share."""
    tokens, (_, mine, dim) = len(order.own), whole.shape
    send, receive = [n * mine for n in order.placement.counts], [tokens * len(share) for share in heads]
    parts = all_to_all(order.by_rank.take(whole).flatten(0, 1), send, receive, order.group).split(receive)
    return torch.cat([part.view(tokens, len(share), dim) for part, share in zip(parts, heads, strict=True)], 1)
