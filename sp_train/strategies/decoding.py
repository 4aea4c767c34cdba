"""Decoding: every rank holds the same few queries, and the keys stay where they are.

Each rank attends to its own keys with all heads, so the merge spans the whole group, whatever layout made the keys.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sp_train.comm.collectives import all_gather
from sp_train.comm.groups import Group
from sp_train.kernels import Kernel, Scores, select_kernel
from sp_train.layout.calls import kernel_calls
from sp_train.layout.heads import Heads
from sp_train.layout.mask import Mask
from sp_train.layout.plan import Block
from sp_train.layout.ranges import Ranges
from sp_train.strategies.blocks import BlockAttention


def plan_decoding(mask: Mask | Ranges, keys: Tensor) -> list[Block]:
    """This rank's `keys`, given by position, as one or two blocks that lie end to end.

    A kernel wants each sequence's keys together. A batch's prompts are, and are read in place. The keys that came
    after them alternate between the sequences, so they make a block of their own, and only they are copied.
    """
    out_of_order = (keys.diff() < 0).nonzero().flatten()[:1] + 1
    queries = torch.arange(len(mask))
    return [Block(part, kernel_calls(mask, queries, part)) for part in keys.tensor_split(out_of_order)]


@torch.no_grad()
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: list[Block],
    group: Group,
    scores: Scores,
    *,
    sinks: Tensor | None = None,
    kernel: str = "auto",
) -> Tensor:
    """Attention of `q`, `[queries, heads, dim]`, over all ranks' keys, in one collective. All ranks get one result."""
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    if scores.dropout:
        scores = replace(scores, seed=hash((int(torch.randint(2**62, (), device="cpu")), group.rank)))
    heads = Heads(0, q.shape[1], q.shape[1] // k.shape[1])
    attention = BlockAttention(select_kernel(q, v, scores, kernel), scores, heads, torch.arange(len(q)))
    sizes = [len(block.keys) for block in blocks]

    with torch.autocast(q.device.type, enabled=False):
        mine = None
        for block, block_k, block_v in zip(blocks, k.split(sizes), v.split(sizes), strict=True):
            mine = attention.forward(q, block_k, block_v, block, mine)
        assert mine is not None
        out, lse = mine
        packed = torch.cat([out.to(lse.dtype), lse[..., None]], dim=2)
        out, lse = _merge(attention.kernel, all_gather(packed[None], [1] * group.size, group))
        if sinks is not None:  # one more key, whose value is zero
            out = out * (lse - sinks).sigmoid()[..., None]
    return out.to(q.dtype)


def _merge(kernel: Kernel, parts: Tensor) -> tuple[Tensor, Tensor]:
    """Folds `[ranks, queries, heads, dim + 1]` in half until one part is left: log2(ranks) calls of the kernel."""
    outs, lses = parts[..., :-1], parts[..., -1]
    while half := len(outs) // 2:
        halves = (x[start : start + half].flatten(0, 1) for start in (0, half) for x in (outs, lses))
        out, lse = (x.unflatten(0, (half, -1)) for x in kernel.merge(*halves))
        outs, lses = (torch.cat([out, outs[-1:]]), torch.cat([lse, lses[-1:]])) if len(outs) % 2 else (out, lse)
    return outs[0], lses[0]
