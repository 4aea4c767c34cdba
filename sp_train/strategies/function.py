"""Sharded attention as one autograd function: trade tokens for heads, attend across the shards, trade back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from sp_train.comm.groups import Group
from sp_train.comm.transfers import OneAhead, Pending
from sp_train.kernels import Kernel, Scores, select_kernel
from sp_train.layout.heads import split_heads
from sp_train.layout.plan import Plan
from sp_train.strategies.blocks import BlockAttention, PositionBias, precise
from sp_train.strategies.shard import ShardAttention
from sp_train.strategies.ulysses import HeadTrade, Side


@dataclass
class SavedAttention:
    """Carries a checkpointed layer's result from forward to recomputation, which then sends and runs nothing."""

    tensors: tuple[Tensor, ...] | None = None  # `out`, then each chunk's `lse`
    offload: bool = False

    def put(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tuple(x.detach().to("cpu" if self.offload else x.device, non_blocking=True) for x in tensors)

    def pop(self, device: torch.device) -> list[Tensor]:
        tensors, self.tensors = self.tensors or (), None
        return [x.to(device, non_blocking=True) for x in tensors]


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
) -> Tensor:
    """Attention for this rank's rows, `[rows, heads, dim]` in the order of the plan's placements.

    `sinks` is `[heads]`. Its gradient, like that of shared rows, is this rank's share.
    """
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    if scores.dropout:
        # Drawn on the host, which checkpointing rewinds. `who` parts ranks that were seeded alike.
        who = group.index if group.handle is None else dist.get_rank()
        scores = replace(scores, seed=hash((int(torch.randint(2**62, (), device="cpu")), who)))
    needs = scores if bias is None else replace(scores, bias=lambda q_rows, k_rows: torch.zeros(()))
    job = _Job(plan, group, select_kernel(q, v, needs, kernel), scores, bias, q.shape[1], k.shape[1])
    with torch.autocast(q.device.type, enabled=False):
        return _Attention.apply(q, k, v, sinks, job, kept)


@dataclass(frozen=True)
class _Job:
    plan: Plan
    group: Group
    kernel: Kernel
    scores: Scores
    bias: PositionBias | None
    heads: int
    kv_heads: int

    def trades(self) -> list[HeadTrade]:
        layout = self.plan.layout
        chunks = split_heads(self.heads, self.kv_heads, layout.head_degree, layout.head_chunks)
        return [HeadTrade(self.plan, chunk, self.group) for chunk in chunks]

    def begin(self, trade: HeadTrade, tensors: Sequence[Tensor]) -> tuple[ShardAttention, Sequence[Tensor]]:
        """Starts on the chunk whose q, k and v lead `tensors`, and hands back the others."""
        attention = BlockAttention(self.kernel, self.scores, trade.heads, self.plan.shard_queries, self.bias)
        return ShardAttention(attention, self.plan, self.group, *tensors[:3]), tensors[3:]


class _Attention(torch.autograd.Function):
    """Ulysses makes two collectives each way. Without `kept`, backward reuses the traded q, k, v and out.

    With `kept`, recomputation has only made this rank's q, k and v again, so they travel with the output's gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, job: _Job, kept: SavedAttention | None
    ) -> Tensor:
        ctx.job, ctx.shapes = job, (q.shape, k.shape, v.shape)
        ctx.traded = kept is None and job.plan.layout.head_degree > 1
        traded: list[Tensor] = []
        if kept is not None and kept.tensors:
            out, *lses = kept.pop(q.device)
        else:
            out, lses = _forward(job, q, k, v, sinks, traded if ctx.traded and any(ctx.needs_input_grad) else None)
            if kept is not None:
                kept.put([out, *lses])
        ctx.save_for_backward(sinks, *lses, *(traded if ctx.traded else (q, k, v, out)))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        job, trades = ctx.job, ctx.job.trades()
        sinks, *saved = ctx.saved_tensors
        lses, saved = saved[: len(trades)], saved[len(trades) :]

        def arrive(chunk: int, trade: HeadTrade) -> Pending[tuple[ShardAttention, Sequence[Tensor]]]:
            if ctx.traded:
                held, parts = saved[4 * chunk : 4 * chunk + 4], []
            else:
                held, parts = [], list(zip(saved, (trade.q, trade.kv, trade.kv, trade.q), strict=True))
            return trade.to_heads(*parts, (dout, trade.out)).then(lambda got: job.begin(trade, [*held, *got]))

        grads = _Homecoming(trades, ctx.shapes, dout)
        dsinks = None if sinks is None else torch.zeros_like(sinks, dtype=precise(sinks.dtype))
        arrivals = OneAhead(arrive(chunk, trade) for chunk, trade in enumerate(trades))
        latest: Pending[None] = Pending.ready(None)
        with torch.autocast(dout.device.type, enabled=False):
            for trade, lse, (shard, (out, chunk_dout)) in zip(trades, lses, arrivals, strict=True):
                if sinks is not None and dsinks is not None:
                    heads = slice(trade.heads.q_start, trade.heads.q_end)
                    pull = torch.linalg.vecdot(out.to(lse.dtype), chunk_dout.to(lse.dtype))
                    dsinks[heads] = -((sinks[heads] - lse).exp() * pull).sum(0)
                send = partial(grads.send, trade, (trade.q, trade.kv, trade.kv))
                latest, earlier = shard.backward(chunk_dout, out, lse).then(send), latest
                earlier.wait()
        latest.wait()
        return *grads.wait(), dsinks, None, None


def _forward(
    job: _Job, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, traded: list[Tensor] | None
) -> tuple[Tensor, list[Tensor]]:
    """Returns the output and each chunk's `lse`, and appends each chunk's q, k, v and output to `traded`."""
    trades = job.trades()

    def arrive(trade: HeadTrade) -> Pending[ShardAttention]:
        return trade.to_heads((q, trade.q), (k, trade.kv), (v, trade.kv)).then(lambda got: job.begin(trade, got)[0])

    output, lses = _Homecoming(trades, [(*q.shape[:2], v.shape[2])], q), []
    for trade, shard in zip(trades, OneAhead(map(arrive, trades)), strict=True):
        out, lse = shard.forward()
        if sinks is not None:  # a sink is one more key, whose value is zero
            sink = sinks[trade.heads.q_start : trade.heads.q_end].to(lse.dtype).expand_as(lse)
            with_sink = torch.logaddexp(lse, sink)
            out, lse = out * (lse - with_sink.nan_to_num(neginf=0.0)).exp().unsqueeze(-1), with_sink
        out = out.to(q.dtype)
        lses.append(lse.nan_to_num(nan=torch.nan, neginf=0.0))  # a row with no keys has no gradient, whatever its lse
        if traded is not None:
            traded += [shard.q, shard.k, shard.v, out]
        output.send(trade, [trade.out], [out])
    return next(output.wait()), lses


class _Homecoming:
    """Collects each chunk's results on the ranks that own the tokens, while the next chunk is computed."""

    def __init__(self, trades: list[HeadTrade], shapes: Sequence[Sequence[int]], like: Tensor) -> None:
        self.whole = len(trades) == 1 and len(trades[0].peers) == 1  # nothing to trade and nothing to join
        self.shapes, self.like = shapes, like
        self.totals: list[Tensor] = []
        self.pending: Pending[None] = Pending.ready(None)

    def send(self, trade: HeadTrade, sides: Sequence[Side], results: Sequence[Tensor]) -> None:
        if self.whole:
            self.totals = list(results)
            return
        if not self.totals:  # only the gradients of K and V have several terms
            dtypes = [precise(self.like.dtype) if side is trade.kv else self.like.dtype for side in sides]
            self.totals = [self.like.new_zeros(s, dtype=dtype) for s, dtype in zip(self.shapes, dtypes, strict=True)]
        self.pending.wait()
        self.pending = trade.to_tokens(self.totals, *zip(results, sides, strict=True))

    def wait(self) -> Iterator[Tensor]:
        self.pending.wait()
        return (total.to(self.like.dtype) for total in self.totals)
