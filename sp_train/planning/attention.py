"""The memory of sharded attention, found by running the strategy on a few narrow tokens. It is linear in both."""

import math
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sp_train.comm.simulated import SimulatedGroup
from sp_train.compat.patching import shadowed
from sp_train.kernels import Kernel, Scores
from sp_train.kernels.shapes import round_up
from sp_train.layout.cost import MULTIPROCESSORS
from sp_train.layout.heads import split_heads
from sp_train.layout.placement import Layout, place
from sp_train.layout.plan import Plan, make_plan
from sp_train.layout.ranges import banded
from sp_train.layout.segments import Segments
from sp_train.planning.indexer import IndexedCost, indexed_cost, shaped
from sp_train.planning.job import Job
from sp_train.planning.meters import LiveTensors
from sp_train.planning.shape import AttentionShape
from sp_train.strategies import function
from sp_train.strategies.function import SavedAttention, attend
from sp_train.strategies.latent import Expansion

SHARD_TOKENS = 64  # at least
NARROW_WINDOW = 2  # stands for any window that is shorter than a shard
NARROWEST = 32  # a head's width, below which its log-sum-exp would weigh too much
RING_STEPS = 3  # a longer ring holds no more at a time


class AttentionMemory(NamedTuple):
    """In bytes."""

    operands: float  # saved for backward beside this rank's output: q, k and v, or Ulysses' copies of all four
    backward: float  # added at the peak of backward, beside the output's gradient. The gradients of q, k and v count
    indices: float = 0  # an indexer's choice, which is kept wherever the output is


def attention_memory(job: Job, shape: AttentionShape, layout: Layout, own: int, keeps_output: bool) -> AttentionMemory:
    """On the busiest rank, which has `own` tokens."""
    if shape.indexer:
        cost = cost_with_indexer(job, shape, own, layout.size)
        return AttentionMemory(cost.operands, cost.buffers, cost.kept)
    narrow = shape.window is not None and shape.window < own * layout.head_degree and layout.sequence_degree > 1
    scale = math.gcd(shape.dim, shape.value_dim, shape.latent, max(shape.dim // NARROWEST, 1))
    widths = {name: getattr(shape, name) // scale for name in ("dim", "value_dim", "latent")}
    shape = replace(shape, window=NARROW_WINDOW if narrow else None, normed=0, **widths)
    # With no exchange of heads, a kept output changes nothing here.
    call = job.kernel, job.dtype, job.deterministic, keeps_output or layout.head_degree == 1
    per_token = _per_token(shape, layout, min(job.per_node, layout.size), *call)
    return AttentionMemory(*(own * scale * size for size in per_token))


def cost_with_indexer(job: Job, shape: AttentionShape, own: int, ranks: int) -> IndexedCost:
    assert shape.indexer is not None
    q = shaped(own, shape.heads, shape.dim, dtype=job.dtype)
    kv = shaped(own * ranks, shape.kv_heads, shape.dim + shape.value_dim, dtype=job.dtype)
    return indexed_cost(
        shape.indexer, q, kv, shape.latent, job.hardware, job.bandwidth(ranks), triton=job.kernel != "ascend"
    )


def busiest_rank(heads: int, kv_heads: int, layout: Layout) -> int:
    """The second shard sees nearly all keys, as the first does, but in more calls. Its ranks may differ in heads."""
    (shares,) = split_heads(heads, kv_heads, layout.head_degree)
    most_heads = max(range(layout.head_degree), key=lambda rank: (len(shares[rank].q), len(shares[rank].kv)))
    return min(layout.sequence_degree - 1, 1) * layout.head_degree + most_heads


def backward_scratch(q: Tensor, v: Tensor, segments: int, deterministic: bool) -> int:
    """The bytes that a fused backward holds beside its results. `q` and `v` are `[tokens, heads, dim]`."""
    heads = q.shape[1]
    # dq is summed in fp32: once, or once for each of the blocks that would otherwise race.
    copies = math.ceil(MULTIPROCESSORS / (heads * segments)) if deterministic else 1
    # dk and dv are made for every query head, and then added up.
    per_query_head = len(v) * heads * (q.shape[2] + v.shape[2]) * v.itemsize if heads > v.shape[1] else 0
    return 4 * copies * q.numel() + per_query_head


@cache
def _per_token(
    shape: AttentionShape,
    layout: Layout,
    per_node: int,
    kernel: str,
    dtype: torch.dtype,
    deterministic: bool,
    keeps_output: bool,
) -> AttentionMemory:
    rank, nodes = busiest_rank(shape.heads, shape.kv_heads, layout), tuple(r // per_node for r in range(layout.size))
    plan = replace(_plan(replace(layout, head_chunks=1, overlap=True), shape.window, rank, nodes), layout=layout)
    own, pair = plan.queries.counts[rank], shape.dim + shape.value_dim
    sizes, expansion = [(shape.heads, shape.dim), (shape.kv_heads, shape.dim), (shape.kv_heads, shape.value_dim)], None
    if shape.latent:
        sizes[1:] = (1, shape.latent // 2), (1, shape.latent - shape.latent // 2)
        expansion = Expansion(torch.empty(shape.latent + 1, shape.heads, pair, dtype=dtype), shape.dim)

    source = torch.zeros((), dtype=dtype, requires_grad=True)
    call = plan, SimulatedGroup(rank, nodes).group, Scores(1.0, deterministic=deterministic)
    with (
        LiveTensors() as meter,
        shadowed(function, "select_kernel", lambda *_: _Allocating(kernel, meter)),
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
    ):
        q, k, v = (source.expand(own, *size).clone() for size in sizes)
        out = attend(q, k, v, *call, kept=SavedAttention() if keeps_output else None, expansion=expansion)
        output, loss = out.nbytes, _Projection.apply(out)
        del q, k, v, out  # what stays is what attention has saved
        saved = meter.restart()["cpu"]
        loss.backward()
    return AttentionMemory((saved - output * keeps_output) / own, (meter.peak["cpu"] - saved - output) / own)


@cache
def _plan(layout: Layout, window: int | None, rank: int, nodes: tuple[int, ...]) -> Plan:
    document = [0, round_up(SHARD_TOKENS, 2 * layout.head_degree) * layout.sequence_degree]
    mask = banded(document, document, window, 0)
    placement = place(mask.work, layout)
    plan = make_plan(mask, placement, placement, layout, rank, nodes)
    return replace(plan, fetches=plan.fetches[:RING_STEPS])


class _Allocating(Kernel):
    """Allocates what the kernel of this name does on a long call, and computes nothing."""

    def __init__(self, name: str, meter: LiveTensors) -> None:
        self.name, self._meter = name, meter

    def refuses(self, q: Tensor, v: Tensor, scores: Scores) -> str | None:
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scores: Scores) -> tuple[Tensor, Tensor]:
        return q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[:2], dtype=torch.float32)

    def merge(self, out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
        return out, lse  # the peak is in backward

    def backward(self, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        dout, q, k, v, out, _, segments, scores = arguments
        is_cudnn = self.name == "cudnn" and not scores.deterministic and segments.left is None
        pads = is_cudnn and segments.right == 0
        by_tiles = self.name == "torch_cpu" or (is_cudnn and not pads)
        dq, dk, dv = (x.new_empty(x.shape, dtype=torch.float32 if by_tiles else x.dtype) for x in (q, k, v))
        scratch = 0 if self.name == "torch_cpu" else backward_scratch(q, v, len(segments), scores.deterministic)
        self._meter.touch("cpu", scratch + pads * sum(x.nbytes for x in (dout, q, k, v, out)))
        return dq, dk, dv


class _Projection(torch.autograd.Function):
    """Takes the place of what follows attention. It saves nothing, and hands back a whole gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor) -> Tensor:
        ctx.shape = out.shape
        return out.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.new_empty(ctx.shape)
