"""All that a rank holds: ZeRO's share of the model's states, and the activations."""

from dataclasses import dataclass

from sp_train.layout.placement import Layout
from sp_train.planning.activations import FP32, activations
from sp_train.planning.job import Job, Savings


@dataclass(frozen=True)
class Memory:
    """Bytes on the busiest rank."""

    weights: float
    gradients: float
    optimizer: float
    saved: float
    working: float
    host: float  # offloaded, and so no part of the total

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.saved + self.working


def memory(job: Job, layout: Layout, savings: Savings, tokens: int) -> Memory:
    shape, size, trained = job.shape, job.element_size, job.trained_parameters

    def share(stage: int) -> float:
        return 1 / job.devices if savings.zero >= stage else 1

    weights = (shape.parameters + job.adapter_parameters) * size * share(3)
    gradients = trained * size * share(2)
    optimizer = trained * 3 * FP32 * share(1)  # a master copy and two moments
    update = trained * FP32 * share(1)  # gradients in fp32, made when the activations are gone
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

    held = activations(job, layout, tokens, savings.offload_activations)
    return Memory(
        weights, gradients, optimizer, held.saved, max(held.working, update - held.saved), host + held.offloaded
    )
