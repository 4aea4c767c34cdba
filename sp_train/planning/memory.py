"""All that a rank holds: its share of the model's states, and the activations."""

from dataclasses import dataclass
from typing import NamedTuple

from sp_train.layout.placement import Layout
from sp_train.planning.activations import activations
from sp_train.planning.job import FP32, Job, Mix, Savings

MICRO_BATCHES = 2  # whose pixels are alive: the running one and the next, whatever the accumulation
READERS, READER_BYTES = 4, 100e6  # threads of a rank that decode, and what one holds of a 1080p video


@dataclass(frozen=True)
class Memory:
    """Bytes on the busiest rank."""

    weights: float
    gradients: float
    optimizer: float
    update: float  # gradients in fp32, made when the activations are gone
    saved: float
    activations: float  # at their peak, the saved ones included
    host: float  # what is offloaded, and the media. It is no part of the total
    media: float

    @property
    def states(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def working(self) -> float:
        return self.total - self.states - self.saved

    @property
    def total(self) -> float:
        return self.total_with(self.activations)

    def total_with(self, activations: float) -> float:
        return self.states + max(activations, self.update)


class _States(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    update: float = 0.0
    host: float = 0.0


def memory(job: Job, layout: Layout, savings: Savings, mix: Mix, tokens: int) -> Memory:
    states = _under_fsdp(job) if savings.fsdp else _under_zero(job, savings, mix, tokens / layout.size)
    held, media = activations(job, layout, tokens, mix), _media(job, layout, tokens)
    return Memory(*states[:4], held.saved, held.peak, states.host + held.offloaded + media, media)


def _under_fsdp(job: Job) -> _States:
    """The shards are in fp32, so they need no master copy. What is gathered is in the dtype that layers compute in."""
    shape, size, sharded = job.shape, job.element_size, FP32 / job.devices
    layer = max(map(job.held_of, shape.layers))
    ends = shape.parameters - sum(layer.parameters for layer in shape.layers)
    # One layer runs, while the next arrives in a buffer from which it is copied.
    weights = (1 + job.reference) * shape.parameters * sharded + (ends + 3 * layer) * size
    gradients = job.trained_parameters * sharded + max(shape.vocabulary * shape.hidden, layer) * (size + FP32)
    return _States(weights, gradients, 2 * job.trained_parameters * sharded)


def _under_zero(job: Job, savings: Savings, mix: Mix, own_tokens: float) -> _States:
    shape, size, trained = job.shape, job.element_size, job.trained_parameters

    def share(stage: int) -> float:
        return 1 / job.devices if savings.zero >= stage else 1

    copies = 2 if job.reference and not job.lora_rank else 1  # LoRA's reference is the model without its adapters
    weights = (copies * shape.parameters + job.adapter_parameters) * size * share(3)
    gradients = trained * size * share(2)
    optimizer = trained * 3 * FP32 * share(1)  # a master copy and two moments
    update = trained * FP32 * share(1)
    host = 0.0
    if savings.offload_states:
        host, gradients, optimizer, update = optimizer + update, 0, 0, 0
        if savings.zero == 3:
            host, weights = host + weights, 0

    # A parameter is gathered whole, and its gradient is whole until it has been reduced.
    largest = max(shape.vocabulary * shape.hidden, shape.layer_parameters)
    if savings.zero == 3:
        weights += (largest + shape.layer_parameters) * size
    if savings.zero >= 2 and not job.lora_rank:
        gradients += largest * size
    if savings.zero == 3 and mix.tiled_layers:  # a layer is then gathered whole, by a hook that holds its gradient
        gradients += own_tokens * shape.hidden * size
    return _States(weights, gradients, optimizer, update, host)


def _media(job: Job, layout: Layout, tokens: int) -> float:
    """What a rank of `finetune` holds on the host: its own pixels in fp32, and its decoders' frames."""
    tower = job.shape.tower
    if tower is None or not job.media_share:
        return 0.0
    own = tokens * job.media_share / (layout.size if job.shape.adapter.media else 1)
    return MICRO_BATCHES * own * tower.patches * tower.pixels * FP32 + READERS * READER_BYTES
