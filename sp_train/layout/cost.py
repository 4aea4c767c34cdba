"""Predicts the time of one attention layer, forward and backward, under each layout, and picks the fastest."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sp_train.layout.heads import split_heads
from sp_train.layout.mask import Mask
from sp_train.layout.placement import Layout, Placement, place
from sp_train.layout.plan import traffic
from sp_train.layout.ranges import Ranges

STRATEGIES = ("auto", "ulysses", "allgather", "ring")
SAMPLED_TOKENS = 256  # per rank: a long mask is judged by a sample of its rows
MOST_CHUNKS = 4
TIE = 1.01  # times this close are within the model's error, and fewer bytes then mean smaller buffers


@dataclass(frozen=True)
class Hardware:
    """Round figures for a class of machine. Only their ratios decide, and never more than the speed."""

    flops: float  # of the attention kernel
    node_bandwidth: float  # bytes a second and rank, inside a node
    network_bandwidth: float
    memory_bandwidth: float
    latency: float  # seconds for a collective and the kernel launches around it
    overlaps: bool  # on a CPU, transfers take the cores that would compute


ACCELERATOR = Hardware(3e14, 2e11, 2.5e10, 2e12, 1e-4, overlaps=True)
CPU = Hardware(1e11, 2e9, 1e9, 1e10, 5e-4, overlaps=False)


@dataclass(frozen=True)
class Workload:
    masks: Sequence[tuple[Mask | Ranges, float]]  # each mask, with its share of the layers
    heads: int
    kv_heads: int
    dim: int
    element_size: int
    nodes: Sequence[int]  # of each rank
    hardware: Hardware
    fixed: tuple[Placement, Placement] | None = None  # queries and keys, when the caller has placed them already
    checkpointed: bool = False  # with kept outputs: Ulysses then trades q, k, v and the output once more, in backward


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    seconds: float
    imbalance: float  # attention work of the busiest rank over the mean
    bytes: float  # received by the busiest rank

    def __str__(self) -> str:
        return f"{self.layout} ({self.seconds * 1e3:.3g} ms, imbalance {self.imbalance:.2f}, {self.bytes / 1e6:.3g} MB)"


def rank_layouts(
    workload: Workload, strategy: str = "auto", head_degree: int | None = None, head_chunks: int | None = None
) -> list[Estimate]:
    """The layouts that the arguments allow, best first. With a `head_degree`, `strategy` names the other axis."""
    size = len(workload.nodes)
    if head_degree is not None:
        degrees = [head_degree]
    elif strategy == "auto":
        degrees = [degree for degree in range(size, 0, -1) if size % degree == 0]
    else:
        degrees = [size if strategy == "ulysses" else 1]

    estimates = []
    for degree in degrees:
        busiest, fetched = _shard_load(workload, Layout(degree, size // degree))
        # A chunk with less than a whole KV head would send that head again.
        chunks = [head_chunks] if head_chunks else range(1, min(max(workload.kv_heads // degree, 1), MOST_CHUNKS) + 1)
        # All-gather holds all the keys that it fetches. Past a shard's worth, memory would grow with the whole length.
        flat = size // degree <= 2 or fetched * (size // degree) <= len(workload.masks[0][0])
        for fetch in ("allgather", "ring") if flat or strategy == "allgather" else ("ring",):
            if fetch == strategy or (strategy in ("auto", "ulysses") and (fetch == "allgather" or degree < size)):
                layouts = [Layout(degree, size // degree, fetch, count) for count in chunks]
                estimates.append(min((_estimate(workload, layout, busiest, fetched) for layout in layouts), key=_time))
    tie = TIE * min(map(_time, estimates))
    return sorted(estimates, key=lambda e: (0, round(e.bytes), e.seconds) if e.seconds <= tie else (1, 0, e.seconds))


def explain(estimates: list[Estimate]) -> str:
    best, *others = estimates
    return f"{best} per layer" + (f"; the next best prediction is {others[0]}" if others else "")


def _time(estimate: Estimate) -> float:
    return estimate.seconds


def _shard_load(workload: Workload, layout: Layout) -> tuple[float, float]:
    """Scores per head on the busiest shard, and the most keys that a shard fetches."""
    if layout.sequence_degree == 1:
        return sum(share * float(mask.work.sum()) for mask, share in workload.masks), 0.0
    stride = max(len(workload.masks[0][0]) // (SAMPLED_TOKENS * layout.size), 1)
    masks = [(_sampled(Mask.of(mask), stride), share) for mask, share in workload.masks]

    def sampled(positions: torch.Tensor) -> torch.Tensor:
        return positions[positions % stride == 0] // stride

    if workload.fixed:
        queries, keys = (Placement(tuple(map(sampled, side.owned)), sampled(side.shared)) for side in workload.fixed)
    else:
        queries = keys = place(torch.stack([share * mask.work.double() for mask, share in masks]).sum(0), layout)
    q_shards = [torch.cat([shard, queries.shared]) for shard in queries.shards(layout)]
    k_shards = [shard.sort().values for shard in keys.shards(layout)]
    busiest = fetched = 0.0
    for (mask, share), (whole, _) in zip(masks, workload.masks, strict=True):
        work = whole[::stride].work
        busiest += share * stride * max(float(work[shard].sum()) for shard in q_shards)
        fetched += share * stride * float(traffic([mask[shard].union() for shard in q_shards], k_shards).sum(0).max())
    return busiest, fetched


def _sampled(mask: Mask, stride: int) -> Mask:
    """Every `stride`th query, over keys that each stand for `stride` of them. An empty range stays empty."""
    terms = []
    for term in mask[::stride].terms:
        lo = term.lo // stride
        terms.append(Ranges(lo, torch.where(term.hi > term.lo, (term.hi + stride - 1) // stride, lo)))
    return Mask(tuple(terms))


def _estimate(workload: Workload, layout: Layout, busiest: float, fetched: float) -> Estimate:
    hardware, nodes = workload.hardware, workload.nodes
    degree, shards = layout.head_degree, layout.sequence_degree
    chunks = split_heads(workload.heads, workload.kv_heads, degree, layout.head_chunks)
    q_heads = max(sum(len(chunk[rank].q) for chunk in chunks) for rank in range(degree))
    kv_heads = max(sum(len(chunk[rank].kv) for chunk in chunks) for rank in range(degree))
    tokens, row = len(workload.masks[0][0]) / shards, workload.dim * workload.element_size

    def bandwidth(peers: list[Sequence[int]]) -> float:
        return hardware.node_bandwidth if all(len(set(p)) == 1 for p in peers) else hardware.network_bandwidth

    compute = busiest * q_heads * workload.dim * 14 / hardware.flops  # 2 products forward, 5 backward
    trades = 2 + workload.checkpointed  # of q, k, v and the output, or of their gradients
    traded = trades * tokens * (degree - 1) / degree * 2 * (q_heads + kv_heads) * row
    gathered = 3 * fetched * kv_heads * 2 * row  # k and v go out twice, their gradients come back
    trading = traded / bandwidth([nodes[start : start + degree] for start in range(0, layout.size, degree)])
    gathering = gathered / bandwidth([nodes[start::degree] for start in range(degree)])

    steps = 0 if not fetched else shards - 1 if layout.fetch == "ring" else 1
    merging = steps * 6 * tokens * q_heads * workload.dim * 4 / hardware.memory_bandwidth  # passes over fp32 sums
    packing = (4 * traded + 2 * gathered) / hardware.memory_bandwidth  # a copy into a buffer, and for trades out of one
    collectives = len(chunks) * (4 * (degree > 1) + 3 * steps)
    hidden = 0.0
    if hardware.overlaps:
        # Chunks hide all transfers but the first. A fetch also hides behind the block before it.
        pipelined = 1 - 1 / len(chunks)
        behind_blocks = compute * steps / shards
        hidden = min(compute, pipelined * trading + max(pipelined * gathering, min(gathering, behind_blocks)))

    mean = sum(share * float(mask.work.sum()) for mask, share in workload.masks) * workload.heads / layout.size
    seconds = compute + trading + gathering - hidden + merging + packing + collectives * hardware.latency
    return Estimate(layout, seconds, busiest * q_heads / mean if mean else 1.0, traded + gathered)
