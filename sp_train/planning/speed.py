"""The time of a step, and the bytes that the busiest rank receives in it. It rests on round figures for hardware."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from sp_train.layout.cost import SAMPLED_TOKENS, Workload, rank_layouts
from sp_train.layout.placement import Layout
from sp_train.layout.ranges import banded
from sp_train.planning.attention import cost_with_indexer
from sp_train.planning.flops import tower_flops
from sp_train.planning.job import FP32, Job, LayerMemoryPolicy, ZeroOptions
from sp_train.planning.memory import Memory
from sp_train.planning.shape import AttentionShape
from sp_train.settings import Settings

HOST_BANDWIDTH = 2.5e10  # bytes a second between a device and its host
HOST_UPDATES = 5e8  # parameters a second and rank, of AdamW on the host
FORWARD_TIME, FORWARD_BYTES = 2 / 7, 1 / 3  # of attention's forward and backward together
TILED_PROJECTIONS = 3  # how many more times a tiled layer makes q, k and v
MIXER_EXCHANGES = 3  # inner widths that a mixer's all-to-alls move for a token in one pass: its inputs and its output


@dataclass(frozen=True)
class Speed:
    attention_bytes: float  # received by the busiest rank in a step
    zero_bytes: float
    imbalance: float
    tokens_per_second: float  # for each device


class _AttentionCost(NamedTuple):
    """Of one layer on the busiest rank: forward and backward together, and what another forward would add."""

    seconds: float
    received: float
    forward_seconds: float
    forward_received: float
    imbalance: float


def speed(
    job: Job, layout: Layout, engine: ZeroOptions, layer_memory: LayerMemoryPolicy, needed: Memory, tokens: int
) -> Speed:
    shape, hardware, own = job.shape, job.hardware, tokens / layout.size
    passes = (3 if job.trains_layers else 2) + job.reference  # forward, and backward for the inputs and for the weights
    encoded = (own if shape.divides_tower else tokens) * job.media_share
    flops = tower_flops(shape, encoded) * ((4 if job.trains_tower else 1) + job.reference)
    flops += 2 * own * shape.active_parameters * passes

    costs = {kind: _attention_cost(job, kind, layout, tokens) for kind in shape.attentions}
    seconds = wire = 0.0
    for layer, policy in zip(shape.layers, layer_memory.per_layer(shape), strict=True):
        flops += 2 * own * layer.active_parameters * policy.recompute
        mixer_bytes = (2 + policy.recompute + job.reference) * MIXER_EXCHANGES * own * layer.mixer * job.element_size
        wire += mixer_bytes * (1 - 1 / layout.size)
        seconds += mixer_bytes / job.bandwidth(layout.size)
        if job.ep_size > 1:  # each token goes to its experts' ranks and comes back
            copies = (2 + policy.recompute + job.reference) * 2 * layer.experts_per_token * (1 - 1 / job.ep_size)
            expert_bytes = copies * own * shape.hidden * job.element_size
            wire += expert_bytes
            seconds += expert_bytes / job.bandwidth(job.ep_size)
        if layer.attention:
            extra_forwards = (policy.recompute and not policy.keep_attention) + job.reference
            cost = costs[layer.attention]
            seconds += cost.seconds + extra_forwards * cost.forward_seconds
            wire += cost.received + extra_forwards * cost.forward_received
            if layer_memory.tiled_layers and policy.recompute:
                flops += 2 * own * shape.hidden * layer.attention.inputs * TILED_PROJECTIONS

    gathered = (2 + job.reference) * shape.parameters if engine.zero == 3 else job.trained_parameters
    reduced = job.trained_parameters * (FP32 if engine.fp32_sums else job.element_size)
    zero_bytes = (reduced + gathered * job.element_size) * (1 - 1 / job.devices)
    if job.ep_size > 1:  # an expert moves only among the ranks that share it
        experts = sum(layer.expert_parameters for layer in shape.layers)
        trained = experts if job.trains_layers else job.adapter_parameters.experts
        zero_bytes -= ((2 + job.reference) * experts * job.element_size + trained * FP32) * (1 - 1 / job.ep_size)
    # A ring over all ranks uses every link of a node.
    seconds += zero_bytes / (hardware.uplink_bandwidth if job.devices > job.per_node else hardware.node_bandwidth)
    seconds += flops / hardware.flops + 2 * (needed.host - needed.media) / HOST_BANDWIDTH
    if engine.offload_states:
        seconds += job.trained_parameters / job.devices / HOST_UPDATES
    slowest = max(costs.values(), key=lambda cost: cost.seconds)
    return Speed(wire, zero_bytes, slowest.imbalance, own / seconds)


def workload(job: Job, attention: AttentionShape, size: int, tokens: int, minimize_memory: bool) -> Workload:
    """For the cost model that `sp_auto` uses: a shorter document, in which each token stands for `scale` tokens."""
    scale, hardware = max(tokens // (SAMPLED_TOKENS * size), 1), job.hardware
    document = torch.tensor([0, tokens // scale])
    left = math.ceil(attention.window / scale) - 1 if attention.window else None
    return Workload(
        masks=[(banded(document, document, left, 0), 1.0)],
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        dim=(attention.dim + attention.value_dim) * scale // 2,
        element_size=job.element_size,
        nodes=[rank // job.per_node for rank in range(size)],
        hardware=replace(hardware, flops=hardware.flops / scale, wave=hardware.wave / scale),
        checkpointed=True,
        minimize_memory=minimize_memory,
    )


def chosen_layout(job: Job, settings: Settings, strategy: str, size: int, tokens: int, tiled: bool) -> Layout:
    """What a run would pick for one document. It judges by the first attention's heads, and by every layer's mask."""
    if job.shape.is_indexed:
        return Layout(1, size, overlap=not tiled)
    kinds = job.shape.attentions
    workloads = [workload(job, kind, size, tokens, minimize_memory=tiled) for kind in kinds]
    masks = [(each.masks[0][0], layers / kinds.total()) for each, layers in zip(workloads, kinds.values(), strict=True)]
    choices = strategy, settings.head_degree_for(size), settings.head_chunks
    return rank_layouts(replace(workloads[0], masks=masks), *choices)[0].layout


def _attention_cost(job: Job, attention: AttentionShape, layout: Layout, tokens: int) -> _AttentionCost:
    if attention.indexer:
        cost = cost_with_indexer(job, attention, math.ceil(tokens / layout.size), layout.size)
        seconds, received = cost.forward_seconds + cost.backward_seconds, cost.forward_received + cost.backward_received
        return _AttentionCost(seconds, received, cost.forward_seconds, cost.forward_received, imbalance=1.0)
    work = workload(job, attention, layout.size, tokens, minimize_memory=not layout.overlap)
    (estimate,) = rank_layouts(work, layout.fetch, layout.head_degree, layout.head_chunks)
    forward = FORWARD_TIME * estimate.seconds, FORWARD_BYTES * estimate.bytes
    return _AttentionCost(estimate.seconds, estimate.bytes, *forward, estimate.imbalance)
