"""Tries every group size, layout and way to save memory, and ranks those that fit."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from sp_train.layout.cost import ACCELERATOR, CPU, MOST_CHUNKS, SAMPLED_TOKENS, TIE, Estimate, Workload, rank_layouts
from sp_train.layout.placement import Layout
from sp_train.layout.ranges import banded
from sp_train.planning.flops import tower_flops
from sp_train.planning.job import Job, Savings
from sp_train.planning.memory import Memory, memory
from sp_train.planning.shape import AttentionShape

USABLE = 0.9  # of a device's memory; the rest is for its runtime, the collectives' buffers and fragmentation
HOST_BANDWIDTH = 2.5e10  # bytes a second between a device and its host
HOST_UPDATES = 5e8  # parameters a second and rank, of AdamW on the host
FORWARD = 2 / 7  # of attention's time: two of its seven products
STEP = 1024  # the longest context is a multiple of this
MOST_STEPS = 2**22


@dataclass(frozen=True)
class Budget:
    device: float  # bytes
    host: float | None  # for each node
    sizes: Sequence[int]
    savings: Sequence[Savings]  # the mildest first

    def admits(self, job: Job, needed: Memory) -> bool:
        on_host = self.host is None or needed.host * job.node_ranks <= self.host
        return on_host and needed.total <= USABLE * self.device


@dataclass(frozen=True)
class Option:
    layout: Layout
    savings: Savings
    memory: Memory
    attention_bytes: float  # received by the busiest rank in a step
    zero_bytes: float
    imbalance: float
    tokens_per_second: float  # for each device

    @property
    def offloads(self) -> bool:
        return self.savings.offload_activations or self.savings.offload_states


def options(job: Job, budget: Budget, tokens: int) -> list[Option]:
    """Each layout that fits, with the mildest savings that it needs. The best comes first, and offload last."""
    found = []
    for size in budget.sizes:
        for variants in _layouts(job, size):
            for savings in budget.savings:
                needs = {layout: memory(job, layout, savings, tokens) for layout in variants}
                if fitting := [layout for layout in variants if budget.admits(job, needs[layout])]:
                    tried = [_option(job, layout, savings, needs[layout], tokens) for layout in fitting]
                    found.append(max(tried, key=lambda option: option.tokens_per_second))
                    break
    found.sort(key=lambda option: (option.offloads, -option.tokens_per_second))
    tied = [
        o for o in found if o.offloads == found[0].offloads and TIE * o.tokens_per_second >= found[0].tokens_per_second
    ]
    # Real links are shared, and slower than their data sheets. So fewer bytes settle a tie.
    return sorted(tied, key=lambda option: option.attention_bytes + option.zero_bytes) + found[len(tied) :]


def leanest(job: Job, budget: Budget, tokens: int) -> tuple[Layout, Savings, Memory]:
    """The choice that needs the least of a device, whether it fits or not."""
    return min(_choices(job, budget, tokens), key=lambda choice: choice[2].total)


def longest(job: Job, budget: Budget) -> int:
    """The most tokens that fit, or 0."""

    def overflows(steps: int) -> bool:
        return not any(budget.admits(job, needed) for *_, needed in _choices(job, budget, (steps + 1) * STEP))

    return bisect_left(range(MOST_STEPS), True, key=overflows) * STEP


def micro_batch_tokens(job: Job, budget: Budget, option: Option, tokens: int) -> int:
    """The most tokens that a group can take at once under an option that fits `tokens`."""

    def overflows(steps: int) -> bool:
        return not budget.admits(job, memory(job, option.layout, option.savings, (steps + 1) * STEP))

    return max(bisect_left(range(MOST_STEPS), True, key=overflows) * STEP, tokens)


def _choices(job: Job, budget: Budget, tokens: int) -> Iterator[tuple[Layout, Savings, Memory]]:
    for size in reversed(budget.sizes):
        for layout in (layout for variants in _layouts(job, size) for layout in variants):
            for savings in budget.savings:
                yield layout, savings, memory(job, layout, savings, tokens)


def _layouts(job: Job, size: int) -> Iterator[list[Layout]]:
    """Each grid of this size in which every rank has a head, with each number of head chunks."""
    for degree in range(min(size, job.shape.heads), 0, -1):
        if size % degree == 0:
            chunks = range(1, min(max(job.shape.kv_heads // degree, 1), MOST_CHUNKS) + 1)
            yield [Layout(degree, size // degree, "allgather", count) for count in chunks]
            if size // degree > 2:  # a ring of two is an all-gather
                yield [Layout(degree, size // degree, "ring", count) for count in chunks]


def _option(job: Job, layout: Layout, savings: Savings, needed: Memory, tokens: int) -> Option:
    shape, hardware, own = job.shape, CPU if job.cpu else ACCELERATOR, tokens / layout.size
    # Forward, recomputation, and backward for the inputs and for the weights.
    flops = 2 * shape.active_parameters * own * ((3 if job.lora_rank else 4) + job.reference)
    encoded = (own if shape.adapter.media else tokens) * job.media_share
    flops += tower_flops(shape, encoded) * ((4 if job.trains_tower else 1) + job.reference)

    estimates = [(_attention(job, kind, layout, tokens), layers) for kind, layers in shape.attentions.items()]
    attending = sum(estimate.seconds * layers for estimate, layers in estimates) * (1 + FORWARD * job.reference)
    wire = sum(estimate.bytes * layers for estimate, layers in estimates) * (1 + job.reference / 3)
    slowest, _ = max(estimates, key=lambda pair: pair[0].seconds * pair[1])

    gathered = (2 + job.reference) * shape.parameters if savings.zero == 3 else job.trained_parameters
    zero_bytes = (job.trained_parameters + gathered) * job.element_size * (1 - 1 / job.devices)
    across_nodes = hardware.network_bandwidth * job.per_node  # a ring over all ranks uses every link of a node
    bandwidth = min(hardware.node_bandwidth, across_nodes) if job.devices > job.per_node else hardware.node_bandwidth

    seconds = flops / hardware.flops + attending + zero_bytes / bandwidth
    seconds += 2 * (needed.host - needed.media) / HOST_BANDWIDTH
    if savings.offload_states:
        seconds += job.trained_parameters / job.devices / HOST_UPDATES
    return Option(layout, savings, needed, wire, zero_bytes, slowest.imbalance, own / seconds)


def _attention(job: Job, attention: AttentionShape, layout: Layout, tokens: int) -> Estimate:
    """The cost model that `sp_auto` uses, on a shorter document in which each token stands for `scale` tokens."""
    hardware = CPU if job.cpu else ACCELERATOR
    scale = max(tokens // (SAMPLED_TOKENS * layout.size), 1)
    document = torch.tensor([0, tokens // scale])
    left = math.ceil(attention.window / scale) - 1 if attention.window else None
    workload = Workload(
        masks=[(banded(document, document, left, 0), 1.0)],
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        dim=(attention.dim + attention.value_dim) * scale // 2,
        element_size=job.element_size,
        nodes=[rank // job.per_node for rank in range(layout.size)],
        hardware=replace(hardware, flops=hardware.flops / scale),
        checkpointed=True,
    )
    (estimate,) = rank_layouts(workload, layout.fetch, layout.head_degree, layout.head_chunks)
    return estimate
