"""What is asked of the planner, and the ways in which it may save memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from sp_train.layout.cost import ACCELERATOR, CPU, Hardware
from sp_train.memory.policy import LayerPolicy, layer_policies
from sp_train.models.loading.lora import add_adapter, lora_config
from sp_train.planning.shape import LayerShape, ModelShape, model_from
from sp_train.settings import Settings

FP32 = 4  # bytes


class AdapterParameters(NamedTuple):
    dense: int
    experts: int


@dataclass(frozen=True)
class Job:
    """Training with AdamW and gradient checkpointing, on one sequence for each group, with every token labelled."""

    shape: ModelShape
    devices: int
    per_node: int = 8
    cpu: bool = False
    element_size: int = 2
    lora_rank: int | None = None
    lora_options: Mapping[str, Any] = field(default_factory=dict)  # the other fields of peft's `LoraConfig`
    quantized: bool = False  # whether the language model's linear layers are held in 4 bits
    freeze_vision: bool = False
    freeze_language_model: bool = False
    media_share: float = 1.0  # of the tokens, for a model with a tower
    reference: bool = False  # whether a frozen copy of the model also runs forward, as in DPO
    deterministic: bool = False
    gpu_kernel: str = "cudnn"  # that attention is taken to run on, unless the ranks are CPUs
    compiles: bool = False  # whether per-token work is fused
    tile_tokens: int | None = None  # the setting of that name
    ep_size: int = 1  # above 1, so many ranks divide the experts, and FSDP2 takes the place of ZeRO

    @property
    def dtype(self) -> torch.dtype:
        """fp16 takes as much memory and time as bf16."""
        return torch.bfloat16 if self.element_size == 2 else torch.float32

    @property
    def device_type(self) -> str:
        return "cpu" if self.cpu else "cuda"

    @property
    def kernel(self) -> str:
        return "torch_cpu" if self.cpu else self.gpu_kernel

    @property
    def hardware(self) -> Hardware:
        return CPU if self.cpu else ACCELERATOR

    def bandwidth(self, ranks: int) -> float:
        """Bytes a second that a rank receives from so many neighbouring ranks."""
        return self.hardware.network_bandwidth if ranks > self.per_node else self.hardware.node_bandwidth

    @property
    def ranks_per_node(self) -> int:
        return min(self.per_node, self.devices)

    @property
    def trains_tower(self) -> bool:
        return not (self.freeze_vision or self.lora_rank)

    @property
    def trains_layers(self) -> bool:
        """Whether the language model's own weights get gradients."""
        return not (self.freeze_language_model or self.lora_rank)

    def gathered_parameters(self, layer: LayerShape) -> float:
        """Those that a rank holds whole while it runs this layer."""
        return layer.parameters - layer.expert_parameters * (1 - 1 / self.ep_size)

    def add_lora(self, model: PreTrainedModel) -> None:
        """In place, by the rule that `finetune` follows. The model's parameters are on `meta`."""
        add_adapter(model, lora_config(model, **{**self.lora_options, "r": self.lora_rank}), on_meta=True)

    @cached_property
    def adapter_parameters(self) -> AdapterParameters:
        if not self.lora_rank:
            return AdapterParameters(0, 0)
        with torch.device("meta"):
            model = model_from(self.shape.config, trust_remote_code=self.shape.trust_remote_code)
            self.add_lora(model)
        trained = {name: weight.numel() for name, weight in model.named_parameters() if weight.requires_grad}
        of_experts = sum(count for name, count in trained.items() if "experts" in name.split("."))
        return AdapterParameters(sum(trained.values()) - of_experts, of_experts)

    @property
    def trained_parameters(self) -> int:
        frozen = self.shape.tower.parameters if self.shape.tower and self.freeze_vision else 0
        frozen += self.shape.language_parameters * self.freeze_language_model
        return sum(self.adapter_parameters) or self.shape.parameters - frozen


@dataclass(frozen=True)
class ZeroOptions:
    """How the model's states are divided, and what waits in host memory."""

    zero: int = 2
    offload_activations: bool = False
    offload_states: bool = False  # the optimizer's, the gradients, and under ZeRO-3 the weights
    fsdp: bool = False  # in place of ZeRO. It shards as stage 3 does
    fp32_sums: bool = True  # whether ZeRO reduces gradients in fp32, and from stage 2 on accumulates them so

    @property
    def offloads(self) -> bool:
        return self.offload_activations or self.offload_states

    def __str__(self) -> str:
        offloads = {"activations": self.offload_activations, "states": self.offload_states}
        offloaded = [name for name, is_on in offloads.items() if is_on]
        engine = "FSDP2" if self.fsdp else f"ZeRO-{self.zero}"
        return engine + (f", {' and '.join(offloaded)} on host" if offloaded else "")


@dataclass(frozen=True)
class LayerMemoryPolicy:
    """What the layers do with their activations. These are the settings of the same names, as numbers of layers."""

    tiled_layers: bool
    keep_attention: int
    offload_activations: int = 0
    keep_activations: int = 0

    def settings(self, layers: int) -> dict[str, bool | int]:
        """Those that differ from their defaults. `tiled_layers` always does, since its default goes by the batch."""
        chosen: dict[str, bool | int] = {"tiled_layers": self.tiled_layers}
        if self.keep_activations:
            chosen["keep_activations"] = self.keep_activations
        if self.keep_attention < layers:
            chosen["keep_attention"] = self.keep_attention or False
        if self.offload_activations:
            chosen["offload_activations"] = True if self.offload_activations == layers else self.offload_activations
        return chosen

    def per_layer(self, shape: ModelShape) -> Sequence[LayerPolicy]:
        return _per_layer(self, shape.layer_types)


@cache  # a search asks thousands of times
def _per_layer(policy: LayerMemoryPolicy, layer_types: tuple[str, ...]) -> Sequence[LayerPolicy]:
    settings: dict[str, Any] = policy.settings(len(layer_types))
    return layer_policies(Settings(**settings), layer_types)
