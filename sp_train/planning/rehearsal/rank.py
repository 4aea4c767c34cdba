"""One rank of a planned job: its model, sharded among peers that are not there, and its step."""

import copy
from collections.abc import Callable

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.autograd.graph import get_gradient_edge
from transformers import PreTrainedModel

from sp_train.comm.simulated import SimulatedGroup
from sp_train.layout.heads import split_heads
from sp_train.layout.placement import Layout
from sp_train.models.parallelize import shard
from sp_train.models.parts import find_parts
from sp_train.planning.job import Job
from sp_train.planning.rehearsal.sample import sample
from sp_train.planning.report import attention_name, settings_section
from sp_train.planning.search import Option
from sp_train.planning.shape import model_from
from sp_train.settings import Settings


def busiest_rank(job: Job, layout: Layout) -> int:
    """The second shard sees nearly all keys, as the first does, but in more calls. Its ranks may differ in heads."""
    (shares,) = split_heads(job.shape.heads, job.shape.kv_heads, layout.head_degree)
    most_heads = max(range(layout.head_degree), key=lambda rank: (len(shares[rank].q), len(shares[rank].kv)))
    return min(layout.sequence_degree - 1, 1) * layout.head_degree + most_heads


def peers_of(job: Job, layout: Layout) -> SimulatedGroup:
    return SimulatedGroup(busiest_rank(job, layout), [rank // job.per_node for rank in range(layout.size)])


def weightless_model(job: Job, option: Option) -> PreTrainedModel:
    """Set up for training as `finetune` would. Its parameters are on `meta`, and its buffers on the host."""
    shape = job.shape
    options = {"attn_implementation": attention_name(option), "trust_remote_code": shape.trust_remote_code}
    with init_empty_weights(include_buffers=False):
        model = model_from(copy.deepcopy(shape.config), dtype=job.dtype, **options)
        if job.lora_rank:
            _add_lora(model, job.lora_rank)
    model.tie_weights()
    if job.freeze_vision:
        model.get_encoder(modality="image").requires_grad_(False)
    model.activation_checkpointing_enable()
    return model.train()


def _add_lora(model: PreTrainedModel, rank: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model  # a second or two that full fine-tuning can save

    linears = {part for layer in find_parts(model).layers for part in layer.modules() if isinstance(part, nn.Linear)}
    names = [name for name, module in model.named_modules() if module in linears]
    inject_adapter_in_model(LoraConfig(r=rank, target_modules=names), model)


def prepare_step(
    job: Job, option: Option, tokens: int, model: PreTrainedModel, peers: SimulatedGroup, device: torch.device
) -> Callable[[], None]:
    """Moves a `weightless_model` to the device and shards it. Returns its forward and backward on one sequence."""
    _give_weights(model, job.dtype, device)
    shard(model, job.shape.adapter, Settings(**settings_section(job, option)), peers.group)
    batch = {name: x if name == "pixel_values" else x.to(device) for name, x in sample(job, model, tokens).items()}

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


def _give_weights(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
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
