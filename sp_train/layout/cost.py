"""Predicts the time of one attention layer, forward and backward, under each layout, and picks the fastest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from sp_train.layout.heads import latent_is_smaller, split_heads
from sp_train.layout.mask import Mask
from sp_train.layout.placement import Layout, Placement, place
from sp_train.layout.plan import traffic
from sp_train.layout.ranges import Ranges, sort
from sp_train.layout.routes import Load, Route, choose_route, link_load
from sp_train.profiling import stage

STRATEGIES = ("auto", "ulysses", "allgather", "ring")
SAMPLED_TOKENS = 256  # per rank: a long mask is judged by a sample of its rows
MOST_CHUNKS = 8
TIE = 1.01  # times this close are within the model's error, and fewer bytes on the wire then decide
ROOMY = 8  # times the spare memory, where memory is not short
FP32 = 4
MULTIPROCESSORS, BLOCK_ROWS = 132, 128  # of an H100, and the rows of one head that each takes at a time
# Lost to calls that do not fill the device. A ring cuts a shard into pieces, and each piece has ragged edges.
IDLE_WAVES, IDLE_WAVES_OF_A_RING = 0.25, 2.5


@dataclass(frozen=True)
class Hardware:
    """Round figures for a class of machine. Only their ratios decide, and never more than the speed."""

    flops: float  # of the attention kernel
    node_bandwidth: float  # bytes a second and rank, inside a node
    network_bandwidth: float  # bytes a second that one rank can send to other nodes
    uplink_bandwidth: float  # and that all ranks of a node can send together, since they share its links
    memory_bandwidth: float
    latency: float  # seconds for a collective and the kernel launches around it
    overlaps: bool  # on a CPU, transfers take the cores that would compute
    wave: float = 0  # rows, over all heads, that the device works on at once. A call's last wave leaves it partly idle
    tile_passes: float = 0  # over fp32 sums, for a shard of fetched keys that the kernel takes in several tiles
    spare_memory: float = 0  # bytes of buffers that are not worth saving, even where memory is short

    def seconds(self, load: Load, row_bytes: float) -> float:
        """The time of a transfer, which is that of its slowest link."""
        return row_bytes * max(
            load.received / self.node_bandwidth,
            load.leaving_rank / self.network_bandwidth,
            load.leaving_node / self.uplink_bandwidth,
        )


ACCELERATOR = Hardware(
    5.5e14,
    2e11,
    2.5e10,
    1e11,
    2.6e12,
    1e-4,
    overlaps=True,
    wave=MULTIPROCESSORS * BLOCK_ROWS,
    tile_passes=24,
    spare_memory=2**31,
)
CPU = Hardware(1e11, 2e9, 1e9, 1e9, 1e10, 5e-4, overlaps=False)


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
    checkpointed: bool = False  # with kept outputs: Ulysses then sends q, k, v and the output once more, in backward
    minimize_memory: bool = False  # chunks of heads travel one at a time, and are as fine as the spare memory asks
    latent: int = 0  # of latent attention: the width from which all heads' keys and values are expanded

    @property
    def tokens(self) -> int:
        return len(self.masks[0][0])

    def excess(self, estimate: "Estimate") -> float:
        """The bytes of its buffers that are worth saving."""
        return max(estimate.memory - self.hardware.spare_memory * (1 if self.minimize_memory else ROOMY), 0)

    @cached_property
    def scores(self) -> float:
        """Of one head, in the mean layer."""
        return sum(share * float(mask.work.sum()) for mask, share in self.masks)


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    seconds: float
    imbalance: float  # attention work of the busiest rank over the mean
    bytes: float  # received by the busiest rank
    memory: float  # bytes of its buffers and sums in backward, beside q, k, v, the output and their gradients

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
    with stage("plan"):
        for degree in degrees:
            shards = _Shards.of(workload, Layout(degree, size // degree))
            for fetch in _fetches(strategy, size // degree, shards.fetched / max(workload.tokens, 1)):
                layout = Layout(degree, size // degree, fetch, overlap=not workload.minimize_memory)
                estimates.append(_with_best_chunks(workload, layout, shards, head_chunks))
    tie = TIE * min(estimate.seconds for estimate in estimates)

    def order(estimate: Estimate) -> tuple[bool, int, int, float]:
        if estimate.seconds > tie:
            return True, 0, 0, estimate.seconds
        excess = workload.excess(estimate) if workload.minimize_memory else 0
        return False, round(excess), round(estimate.bytes), estimate.seconds

    return sorted(estimates, key=order)


def explain(estimates: list[Estimate]) -> str:
    best, *others = estimates
    return f"{best} per layer" + (f"; the next best prediction is {others[0]}" if others else "")


def _fetches(strategy: str, shards: int, fetched_share: float) -> list[Literal["allgather", "ring"]]:
    if strategy in ("allgather", "ring"):
        return ["ring" if strategy == "ring" else "allgather"]
    if shards == 1:
        return ["allgather"]
    # All-gather holds all the keys that it fetches. Past a shard's worth, memory would grow with the whole length.
    return ["allgather", "ring"] if shards == 2 or fetched_share * shards <= 1 else ["ring"]


@dataclass(frozen=True)
class _Shards:
    """What the shards of the sequence compute and see of each other, judged by every `stride`th token."""

    busiest: float  # scores of one head on the busiest shard
    held: Sequence[int] = ()  # keys of each shard
    wanted: Sequence[tuple[Tensor, float]] = ()  # each mask's `traffic`, with its share of the layers

    @property
    def fetched(self) -> float:
        """The most keys that a shard sees of the others'."""
        return sum(share * float(counts.sum(0).max()) for counts, share in self.wanted)

    @staticmethod
    def of(workload: Workload, layout: Layout) -> "_Shards":
        if layout.sequence_degree == 1:
            return _Shards(workload.scores)
        stride = max(workload.tokens // (SAMPLED_TOKENS * layout.size), 1)
        masks = [(Mask.of(mask)[::stride], share) for mask, share in workload.masks]

        def sampled(positions: Tensor) -> Tensor:
            return positions[positions % stride == 0] // stride

        if workload.fixed:
            queries, keys = (Placement(tuple(map(sampled, x.owned)), sampled(x.shared)) for x in workload.fixed)
        else:
            queries = keys = place(torch.stack([share * mask.work.double() for mask, share in masks]).sum(0), layout)
        q_shards = [torch.cat([shard, queries.shared]) for shard in queries.shards(layout)]
        k_shards = [sort(shard * stride)[0] for shard in keys.shards(layout)]
        busiest, wanted = 0.0, []
        for mask, share in masks:
            of_shards = [mask[shard] for shard in q_shards]
            busiest += share * stride * max(float(part.work.sum()) for part in of_shards)
            wanted.append((stride * traffic([_rounded(part.union(), stride) for part in of_shards], k_shards), share))
        return _Shards(busiest, [stride * len(shard) for shard in k_shards], wanted)


def _rounded(ranges: Ranges, stride: int) -> Ranges:
    """A sampled key stands for the `stride` keys from it on, so a range that starts among those includes it."""
    return Ranges(ranges.lo - ranges.lo % stride, ranges.hi).union() if stride > 1 else ranges


def _with_best_chunks(workload: Workload, layout: Layout, shards: _Shards, head_chunks: int | None) -> Estimate:
    routes = [(*choose_route(counts, shards.held, layout, workload.nodes), share) for counts, share in shards.wanted]
    counts = [head_chunks] if head_chunks else _chunk_counts(workload, layout.head_degree)
    estimates = [_estimate(workload, replace(layout, head_chunks=count), shards.busiest, routes) for count in counts]
    if not workload.minimize_memory:
        tie = TIE * min(estimate.seconds for estimate in estimates)
        estimates = [estimate for estimate in estimates if estimate.seconds <= tie]
    elif all(map(workload.excess, estimates)):
        return estimates[-1]
    return min(estimates, key=lambda estimate: (workload.excess(estimate), estimate.seconds))


def _chunk_counts(workload: Workload, degree: int) -> range:
    """A chunk with part of a KV head sends that head again. Only Ulysses has so few, and such large chunks."""
    heads = workload.heads if workload.minimize_memory and degree > 1 else workload.kv_heads
    return range(1, min(max(heads // degree, 1), MOST_CHUNKS) + 1)


def _estimate(workload: Workload, layout: Layout, busiest: float, routes: list[tuple[Route, Load, float]]) -> Estimate:
    hardware, nodes, size = workload.hardware, workload.nodes, workload.element_size
    degree, shards = layout.head_degree, layout.sequence_degree
    chunks = split_heads(workload.heads, workload.kv_heads, degree, layout.head_chunks)
    # The numbers in one token's q, and in its k and v together, on the busiest rank.
    q = workload.dim * max(sum(len(chunk[rank].q) for chunk in chunks) for rank in range(degree))
    kv = 2 * workload.dim * max(sum(len(chunk[rank].kv) for chunk in chunks) for rank in range(degree))
    tokens = workload.tokens / shards
    compute = busiest * q * 14 / hardware.flops  # 2 products forward, 5 backward
    waves = tokens * q / workload.dim / len(chunks) / hardware.wave if hardware.wave else math.inf  # of one chunk
    compute *= 1 + (IDLE_WAVES_OF_A_RING if shards > 1 else IDLE_WAVES) / max(waves, 1)
    sent_kv, expanding = kv, 0.0
    if workload.latent and latent_is_smaller(workload.latent, workload.heads, 2 * workload.dim, layout):
        # A reader expands each key in forward, and takes three such products in backward.
        sent_kv, expanding = workload.latent * len(chunks), 8 * workload.latent * kv / hardware.flops

    ulysses_bytes = ulysses = 0.0
    if degree > 1:
        sets = [nodes[start : start + degree] for start in range(0, layout.size, degree)]
        load = link_load((1 - torch.eye(degree, dtype=torch.float64)) * tokens / degree, sets)
        row = (2 + workload.checkpointed) * (2 * q + sent_kv) * size  # q, k, v and the output, or their gradients
        ulysses_bytes, ulysses = load.received * row, hardware.seconds(load, row)

    fetch_bytes = fetching = steps = held = fetched = 0.0
    for route, load, share in routes:
        # K and V go out twice. Their gradients come back, in fp32 if they are summed on the way.
        row = sent_kv * (2 * size + (max(size, FP32) if route in (Route.ALL_GATHER, Route.NEIGHBOURS) else size))
        count = 0 if not load.received else shards - 1 if route in (Route.DIRECT, Route.NEIGHBOURS) else 1
        fetch_bytes += share * load.received * row
        fetching += share * hardware.seconds(load, row)
        steps, fetched = steps + share * count, fetched + share * load.received
        compute += share * load.received * expanding
        held = max(held, load.received if count <= 1 else min(load.received, tokens))

    merging = (6 * steps * tokens + hardware.tile_passes * fetched) * q * FP32 / hardware.memory_bandwidth
    joined = 3 * tokens * (2 * q + kv) * size * (degree == 1 and len(chunks) > 1)  # Ulysses joins its chunks anyway
    packing = (4 * ulysses_bytes + 2 * fetch_bytes + joined) / hardware.memory_bandwidth  # copies in and out of buffers
    # Each chunk has its all-to-alls, three transfers for a step, and a device's two calls for each block of keys.
    latency = len(chunks) * (4 * (degree > 1) + 3 * steps + 2 * (steps + 1) * bool(hardware.wave)) * hardware.latency
    hidden = 0.0
    if hardware.overlaps:
        # Chunks hide all their all-to-alls but the first. A fetch hides behind the block before it.
        hidden = min(
            compute, layout.overlap * (1 - 1 / len(chunks)) * ulysses + min(fetching, compute * steps / shards)
        )
    seconds = compute + ulysses + fetching - hidden + merging + packing + latency

    exchanged = tokens * (3 * q + kv) * size * (degree > 1) * (2 if layout.overlap and len(chunks) > 1 else 1)
    memory = (exchanged + tokens * (q + kv) * FP32 + held * kv * (3 * size + FP32)) / len(chunks)
    mean = workload.scores * workload.heads * workload.dim / layout.size
    return Estimate(layout, seconds, busiest * q / mean if mean else 1.0, ulysses_bytes + fetch_bytes, memory)
