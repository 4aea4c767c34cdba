"""One rank of a planned job: its model, sharded among peers that are not there, and its step."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.autograd.graph import get_gradient_edge
from transformers import PreTrainedModel

from sp_train.comm.simulated import SimulatedGroup
from sp_train.layout.placement import Layout
from sp_train.models.parallelize import shard
from sp_train.models.parts import find_parts, output_layer
from sp_train.planning.attention import busiest_rank
from sp_train.planning.job import Job
from sp_train.planning.rehearsal.experts import divide_experts
from sp_train.planning.rehearsal.sample import sample
from sp_train.planning.report import attention_name, settings_section
from sp_train.planning.search import Option
from sp_train.planning.shape import model_from
from sp_train.settings import Settings


class Peers(NamedTuple):
    """The absent ranks that the busiest one shares its sequence with, and those that it shares its experts with."""

    sequence: SimulatedGroup
    experts: SimulatedGroup

    @staticmethod
    def of(job: Job, layout: Layout) -> "Peers":
        rank = busiest_rank(job.shape.heads, job.shape.kv_heads, layout)
        nodes = [rank // job.per_node for rank in range(job.devices)]
        return Peers(SimulatedGroup(rank, nodes[: layout.size]), SimulatedGroup(0, nodes[: job.ep_size]))


def weightless_model(job: Job, option: Option, peers: Peers) -> PreTrainedModel:
    """Set up for training as `finetune` would. Its parameters are on `meta`, and its buffers on the host."""
    shape = job.shape
    options = {"attn_implementation": attention_name(option), "trust_remote_code": shape.trust_remote_code}
    with init_empty_weights(include_buffers=False):
        model = model_from(copy.deepcopy(shape.config), dtype=job.dtype, **options)
        if job.ep_size > 1:
            divide_experts(model, peers.experts.group)
        if job.lora_rank:
            job.add_lora(model)
    model.tie_weights()
    if job.freeze_vision:
        model.get_encoder(modality="image").requires_grad_(False)
    if job.freeze_language_model:
        nn.ModuleList([find_parts(model).decoder, output_layer(model)]).requires_grad_(False)
    model.activation_checkpointing_enable()
    return model.train()


def prepare_step(
    job: Job,
    option: Option,
    tokens: int,
    model: PreTrainedModel,
    peers: Peers,
    device: torch.device,
    documents: Sequence[int] = (),
) -> Callable[[], None]:
    """Moves a `weightless_model` to the device and shards it. Returns its forward and backward on one sequence."""
    _allocate_weights(model, job.dtype, device)
    shard(model, job.shape.adapter, Settings(**settings_section(job, option)), peers.sequence.group)
    batch = {name: x if name == "pixel_values" else x.to(device) for name, x in sample(job, model, tokens).items()}
    if documents:
        batch["position_ids"] = torch.cat([torch.arange(length) for length in documents])[None].to(device)

    def step() -> None:
        # Each gradient is dropped as it arrives, as ZeRO drops it once it is in a buffer of its own.
        accumulators = {weight: get_gradient_edge(weight).node for weight in model.parameters() if weight.requires_grad}
        for weight, accumulator in accumulators.items():
            accumulator.register_hook(lambda *_, weight=weight: setattr(weight, "grad", None))
        if job.reference:
            with torch.no_grad():
                model(**batch)
        model(**batch).loss.backward()

    return step


def _allocate_weights(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Weights of one shape share their memory, so that a model which only fits under ZeRO-3 can be played too."""
    values: dict[torch.Size, torch.Tensor] = {}
    placed: dict[nn.Parameter, nn.Parameter] = {}
    for weight in model.parameters():
        if weight.shape not in values:
            mean = 1.0 if weight.ndim == 1 else 0.0
            values[weight.shape] = torch.empty(weight.shape, dtype=dtype, device=device).normal_(mean, 0.02)
        placed[weight] = nn.Parameter(values[weight.shape], weight.requires_grad)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, placed[weight])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
