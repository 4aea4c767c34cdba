"""Sharded attention as one autograd function: Ulysses over the heads, and inside it a ring over the sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from sp_train.comm.groups import Group
from sp_train.kernels import Kernel, Scores, select_kernel
from sp_train.kernels.shapes import precise
from sp_train.kernels.varlen import follow_autocast, with_new_seed
from sp_train.layout.heads import Heads, latent_is_smaller
from sp_train.layout.plan import Plan
from sp_train.memory.offload import HostStore, Offloaded
from sp_train.strategies.blocks import BlockAttention, PositionBias
from sp_train.strategies.latent import Expansion, LatentBlockAttention
from sp_train.strategies.ring import ring_backward, ring_forward
from sp_train.strategies.ulysses import Ulysses


@dataclass
class SavedAttention:
    """Carries a checkpointed layer's result from forward to recomputation, which then sends and runs nothing."""

    host: HostStore | None = None  # where the tensors wait, if not on their device
    tensors: Sequence[Tensor | Offloaded] = ()  # `out`, then each chunk's `lse`

    def put(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = [self.host.put(x) if self.host else x.detach() for x in tensors]

    def pop(self) -> list[Tensor]:
        tensors, self.tensors = self.tensors, ()
        return [x if isinstance(x, Tensor) else x.get() for x in tensors]


@torch.compiler.disable
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    group: Group,
    scores: Scores,
    *,
    sinks: Tensor | None = None,
    bias: PositionBias | None = None,
    kernel: str = "auto",
    kept: SavedAttention | None = None,
    expansion: Expansion | None = None,
) -> Tensor:
    """Attention for this rank's rows, `[rows, heads, dim]` in the order of the plan's placements.

    `sinks` is `[heads]`. Its gradient, like that of shared rows, is this rank's share. With an `expansion`, `k` and
    `v` are the two parts of a latent.
    """
    q, k, v = follow_autocast(q, k, v)
    values = v
    if expansion is not None:
        expansion = expansion._replace(matrix=expansion.matrix.to(q.dtype))
        values = v.new_empty(0, q.shape[1], expansion.value_dim)
        _, heads, head_width = expansion.matrix.shape
        if not latent_is_smaller(k.shape[2] + v.shape[2], heads, head_width, plan.layout):
            (k, v), expansion = expansion(k, v), None
    if scores.dropout:
        real = isinstance(group.handle, dist.ProcessGroup)
        scores = with_new_seed(scores, dist.get_rank() if real else group.index * group.size + group.rank)
    needs = scores if bias is None else replace(scores, bias=lambda q_rows, k_rows: torch.zeros(()))
    ulysses = Ulysses(plan, group, q.shape[1], k.shape[1])
    setup = _Setup(plan, group, ulysses, select_kernel(q, values, needs, kernel), scores, bias)
    with torch.autocast(q.device.type, enabled=False):
        return _Attention.apply(q, k, v, sinks, expansion and expansion.matrix, setup, kept)


@dataclass(frozen=True)
class _Setup:
    """What forward and backward of one call share."""

    plan: Plan
    group: Group
    ulysses: Ulysses
    kernel: Kernel
    scores: Scores
    bias: PositionBias | None

    def blocks(self, heads: Heads, expansion: Expansion | None, dmatrix: Tensor | None = None) -> BlockAttention:
        common = self.kernel, self.scores, heads, self.plan.shard_queries, self.bias
        if expansion is None:
            return BlockAttention(*common)
        dmatrix = None if dmatrix is None else dmatrix[:, heads.q_start : heads.q_end]
        return LatentBlockAttention(*common, expansion=expansion.of_heads(heads.q), dmatrix=dmatrix)


class _Attention(torch.autograd.Function):
    """Ulysses makes two all-to-alls each way. Without `kept`, backward reuses the exchanged q, k, v and output.

    With `kept`, recomputation has only made this rank's q, k and v again, so they travel with the output's gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        matrix: Tensor | None,
        setup: _Setup,
        kept: SavedAttention | None,
    ) -> Tensor:
        expansion = None if matrix is None else Expansion(matrix, q.shape[2])
        ctx.setup, ctx.shapes = setup, (q.shape, k.shape, v.shape)
        ctx.saves_exchanged = kept is None and setup.plan.layout.head_degree > 1
        lses: list[Tensor] = []
        exchanged: list[Tensor] = []

        def compute(chunk: int, heads: Heads, inputs: Sequence[Tensor]) -> list[Tensor]:
            out, lse = ring_forward(setup.blocks(heads, expansion), setup.plan, setup.group, *inputs)
            if sinks is not None:
                out, lse = _with_sinks(out, lse, sinks[heads.q_start : heads.q_end])
            out = out.to(q.dtype)
            lses.append(lse.nan_to_num(nan=torch.nan, neginf=0.0))  # a row with no keys has no gradient anyway
            if ctx.saves_exchanged and any(ctx.needs_input_grad):
                exchanged.extend([*inputs, out])
            return [out]

        if kept is not None and kept.tensors:
            out, *lses = kept.pop()
        else:
            shape = *q.shape[:2], expansion.value_dim if expansion else v.shape[2]
            (out,) = setup.ulysses.run([(q, "q"), (k, "kv"), (v, "kv")], compute, [(shape, "out")])
            if kept is not None:
                kept.put([out, *lses])
        ctx.save_for_backward(sinks, matrix, *lses, *(exchanged if ctx.saves_exchanged else (q, k, v, out)))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        setup, chunks = ctx.setup, len(ctx.setup.ulysses.chunks)
        sinks, matrix, *saved = ctx.saved_tensors
        lses, saved = saved[:chunks], saved[chunks:]
        dsinks = None if sinks is None else torch.zeros_like(sinks, dtype=precise(sinks.dtype))
        expansion = None if matrix is None else Expansion(matrix, ctx.shapes[0][2])
        dmatrix = torch.zeros_like(matrix, dtype=precise(matrix.dtype)) if ctx.needs_input_grad[4] else None

        def compute(chunk: int, heads: Heads, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
            dout, lse = inputs[0], lses[chunk]
            q, k, v, out = saved[4 * chunk : 4 * chunk + 4] if ctx.saves_exchanged else inputs[1:]
            if dsinks is not None:
                own = slice(heads.q_start, heads.q_end)
                pull = torch.linalg.vecdot(out.to(lse.dtype), dout.to(lse.dtype))
                dsinks[own] = -((sinks[own] - lse).exp() * pull).sum(0)
            blocks = setup.blocks(heads, expansion, dmatrix)
            return ring_backward(blocks, setup.plan, setup.group, dout, q, k, v, out, lse)

        # All that backward reads of a shared output is its own heads, so that is sliced as q is.
        again = [] if ctx.saves_exchanged else zip(saved, ("q", "kv", "kv", "q"), strict=True)
        outputs = list(zip(ctx.shapes, ("q", "kv", "kv"), strict=True))
        with torch.autocast(dout.device.type, enabled=False):
            grads = setup.ulysses.run([(dout, "out"), *again], compute, outputs)
        return *grads, dsinks, dmatrix, None, None


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A head's sink is one more key, whose value is zero."""
    with_sink = torch.logaddexp(lse, sinks.to(lse.dtype).expand_as(lse))
    return out * (lse - with_sink.nan_to_num(neginf=0.0)).exp().unsqueeze(-1), with_sink
