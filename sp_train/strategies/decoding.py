"""Decoding: every rank holds the same few queries, and the keys stay where they are.

Each rank attends to its own keys with all heads, so the merge spans the whole group, whatever layout made the keys.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sp_train.comm.groups import Group
from sp_train.comm.transfers import start_all_gather
from sp_train.kernels import Scores, select_kernel
from sp_train.kernels.varlen import follow_autocast, with_new_seed
from sp_train.layout.calls import single_query_calls
from sp_train.layout.heads import Heads
from sp_train.layout.mask import Mask
from sp_train.layout.plan import Block
from sp_train.layout.ranges import Ranges
from sp_train.profiling import stage
from sp_train.strategies.blocks import BlockAttention

FEW_KEYS = 1024  # are quicker to copy than a second call and a merge would be


def plan_decoding(mask: Mask | Ranges, keys: Tensor) -> list[Block]:
    """This rank's `keys`, given by position, as one or two blocks that lie end to end.

    A kernel wants each sequence's keys together. A batch's prompts are, and are read in place. The keys that came
    after them alternate between the sequences, so they make a block of their own, and only they are copied.
    """
    parts = keys.tensor_split((keys.diff() < 0).nonzero().flatten()[:1] + 1) if len(keys) > FEW_KEYS else [keys]
    return [Block(part, single_query_calls(mask, part)) for part in parts]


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
    q, k, v = follow_autocast(q, k, v)
    scores = with_new_seed(replace(scores, decoding=True), group.rank)
    heads = Heads(0, q.shape[1], q.shape[1] // k.shape[1])
    attention = BlockAttention(select_kernel(q, v, scores, kernel), scores, heads, torch.arange(len(q)))
    sizes = [len(block.keys) for block in blocks]
    parts = [(k, v)] if len(blocks) == 1 else zip(k.split(sizes), v.split(sizes), strict=True)

    with torch.autocast(q.device.type, enabled=False):
        mine = None
        for block, (block_k, block_v) in zip(blocks, parts, strict=True):
            mine = attention.forward(q, block_k, block_v, block, mine)
        assert mine is not None
        out, lse = mine
        if group.size > 1:
            everyone = start_all_gather(torch.cat([out, lse[..., None]], dim=2)[None], group).wait()
            with stage("merge"):
                out, lse = attention.kernel.merge_all(everyone[..., :-1], everyone[..., -1])
        if sinks is not None:  # one more key, whose value is zero
            out = out * (lse - sinks).sigmoid()[..., None]
    return out.to(q.dtype)
