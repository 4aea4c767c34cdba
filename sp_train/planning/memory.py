"""All that a rank holds: its share of the model's states, and the activations."""

from dataclasses import dataclass
from typing import NamedTuple

from sp_train.layout.placement import Layout
from sp_train.planning.activations import activations
from sp_train.planning.job import FP32, Job, LayerMemoryPolicy, ZeroOptions

QUANTIZED = 0.5625  # bytes of a 4-bit weight, with its share of a scale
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


def memory(job: Job, layout: Layout, engine: ZeroOptions, policy: LayerMemoryPolicy, tokens: int) -> Memory:
    states = _under_fsdp(job) if engine.fsdp else _under_zero(job, engine, policy, tokens / layout.size)
    held, media = activations(job, layout, tokens, policy), _media(job, layout, tokens)
    return Memory(*states[:4], held.saved, held.peak, states.host + held.offloaded + media, media)


def _under_fsdp(job: Job) -> _States:
    """Trained shards are in fp32, so they need no master copy. What is gathered is in the layers' dtype."""
    shape, size = job.shape, job.element_size
    layer = max(map(job.gathered_parameters, shape.layers))
    ends = shape.parameters - sum(layer.parameters for layer in shape.layers)
    gathered = (ends + 3 * layer) * size  # one layer runs, while the next arrives in a buffer from which it is copied
    if job.lora_rank:  # every rank has the dense adapters whole, and its own experts' adapters
        trained = (job.adapter_parameters.dense + job.adapter_parameters.experts / job.ep_size) * FP32
        return _States(shape.parameters * size / job.devices + gathered + trained, trained, 2 * trained)
    weights = (1 + job.reference) * shape.parameters * FP32 / job.devices + gathered
    trained = job.trained_parameters * FP32 / job.devices
    return _States(weights, trained + max(shape.vocabulary * shape.hidden, layer) * (size + FP32), 2 * trained)


def _under_zero(job: Job, engine: ZeroOptions, policy: LayerMemoryPolicy, own_tokens: float) -> _States:
    shape, size, trained = job.shape, job.element_size, job.trained_parameters

    def share(stage: int) -> float:
        return 1 / job.devices if engine.zero >= stage else 1

    copies = 2 if job.reference and not job.lora_rank else 1  # LoRA's reference is the model without its adapters
    weights = (copies * shape.parameters + sum(job.adapter_parameters)) * size * share(3)
    if job.quantized:  # experts are no linear layers, and stay as they are
        linear = sum(layer.parameters - layer.expert_parameters for layer in shape.layers)
        weights -= linear * (size - QUANTIZED) * share(3)
    gradients = trained * (FP32 if engine.fp32_sums and engine.zero >= 2 else size) * share(2)
    optimizer = trained * 3 * FP32 * share(1)  # a master copy and two moments
    update = trained * FP32 * share(1)
    host = 0.0
    if engine.offload_states:
        host, gradients, optimizer, update = optimizer + update, 0, 0, 0
        if engine.zero == 3:
            host, weights = host + weights, 0

    # A parameter is gathered whole, and its gradient is whole until it has been reduced, by way of a copy in fp32.
    largest = max(shape.vocabulary * shape.hidden, shape.layer_parameters)
    if engine.zero == 3:
        weights += (largest + shape.layer_parameters) * size
    if engine.zero >= 2 and job.trains_layers:
        gradients += largest * (size + FP32 * (engine.fp32_sums and size < FP32))
    if engine.zero == 3 and policy.tiled_layers:
        gradients += own_tokens * shape.hidden * size  # the hook that gathers a whole layer holds its input's gradient
    return _States(weights, gradients, optimizer, update, host)


def _media(job: Job, layout: Layout, tokens: int) -> float:
    """What a rank of `finetune` holds on the host: its own pixels in fp32, and its decoders' frames."""
    tower = job.shape.tower
    if tower is None or not job.media_share:
        return 0.0
    own = tokens * job.media_share / (layout.size if job.shape.divides_tower else 1)
    return MICRO_BATCHES * own * tower.patches * tower.pixels * FP32 + READERS * READER_BYTES
