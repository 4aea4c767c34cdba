"""What is asked of the planner, and the ways in which it may save memory."""

from dataclasses import dataclass

import torch

from sp_train.planning.shape import ModelShape


@dataclass(frozen=True)
class Job:
    """Training with AdamW and gradient checkpointing, on one sequence for each group, with every token labelled."""

    shape: ModelShape
    devices: int
    per_node: int = 8
    cpu: bool = False
    element_size: int = 2
    lora_rank: int | None = None
    freeze_vision: bool = False
    media_share: float = 1.0  # of the tokens, for a model with a tower
    reference: bool = False  # whether a frozen copy of the model also runs forward, as in DPO
    deterministic: bool = False

    @property
    def dtype(self) -> torch.dtype:
        """fp16 takes as much memory and time as bf16."""
        return torch.bfloat16 if self.element_size == 2 else torch.float32

    @property
    def node_ranks(self) -> int:
        return min(self.per_node, self.devices)

    @property
    def trains_tower(self) -> bool:
        return not (self.freeze_vision or self.lora_rank)

    @property
    def adapter_parameters(self) -> int:
        return (self.lora_rank or 0) * sum(map(sum, self.shape.linears))

    @property
    def trained_parameters(self) -> int:
        frozen = self.shape.tower.parameters if self.shape.tower and self.freeze_vision else 0
        return self.adapter_parameters or self.shape.parameters - frozen


@dataclass(frozen=True)
class Savings:
    zero: int = 2
    offload_activations: bool = False
    offload_states: bool = False  # the optimizer's, the gradients, and under ZeRO-3 the weights

    def __str__(self) -> str:
        offloaded = ["activations"] * self.offload_activations + ["states"] * self.offload_states
        return f"ZeRO-{self.zero}" + (f", {' and '.join(offloaded)} on host" if offloaded else "")
