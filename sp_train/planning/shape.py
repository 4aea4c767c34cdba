"""The dimensions and parameter counts of a model, read from a copy of it that has no weights."""

import re
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from sp_train.errors import SequenceParallelError
from sp_train.models.adapters import Adapter, registered_adapter
from sp_train.models.families.tested import tested_adapter
from sp_train.models.parts import find_parts, output_layer, trained_part
from sp_train.planning.indexer import IndexerShape, indexer_of
from sp_train.verify.images import setting

MIXER_OUTPUTS = ("out_proj.weight", "o_proj.weight")  # a mixer ends in a projection from its inner width
# A tower's names for the side of the square of patches that become one token.
MERGED_SIDE = (
    "spatial_merge_size",
    "merge_size",
    "merge_kernel_size",
    "pooling_kernel_size",
    "scale_factor",
    "downsample_factor",
)


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    dim: int  # of a query's and a key's head
    value_dim: int
    window: int | None
    normed: int  # values of a token that pass a norm inside the module: q, k and v, or latent attention's latents
    latent: int  # the width that keys and values are expanded from, or 0
    indexer: IndexerShape | None = None  # if each query attends only to the keys that one chooses

    @property
    def inputs(self) -> int:
        """The values in a token's q, k and v."""
        return self.heads * self.dim + self.kv_heads * (self.dim + self.value_dim)

    @property
    def outputs(self) -> int:
        return self.heads * self.value_dim


@dataclass(frozen=True)
class LayerShape:
    parameters: int
    active_parameters: int  # that one token meets
    expert_parameters: int  # of all its routed experts
    attention: AttentionShape | None
    mixer: int  # the inner width of a recurrence or convolution, or 0
    mlp: int  # for a mixture of experts, the summed width of those that a token is sent to
    experts_per_token: int  # 0 for a dense layer
    norms: int  # on the residual stream
    routes_in_fp32: bool  # whether the router's weights for the experts are in fp32, as in DeepSeek's family


@dataclass(frozen=True)
class TowerShape:
    parameters: int
    layers: int
    hidden: int
    mlp: int
    patches: float  # for each token that the language model sees
    patch_side: int  # in pixels
    pixels: int  # values in a patch
    outputs: int  # sets of features that it hands to the language model


@dataclass(frozen=True)
class ModelShape:
    config: PreTrainedConfig  # the whole model's
    trust_remote_code: bool
    adapter: Adapter
    parameters: int
    layer_parameters: int  # of the largest layer
    active_parameters: int  # that one token meets in the layers and the output layer
    language_parameters: int  # all but those of towers and projectors
    layers: tuple[LayerShape, ...]
    layer_types: tuple[str, ...]
    hidden: int
    vocabulary: int
    layer_embeddings: int  # values that a token brings along for the layers, as in Gemma 4
    scales_in_fp32: bool  # whether norms apply their weights before they round, as Gemma's do
    streams: int  # copies of the hidden state that pass from layer to layer, as with hyper-connections
    tied: bool  # whether the output layer is the embedding
    tower: TowerShape | None
    divisible_experts: int  # in a layer, if transformers has a plan to divide them among ranks, or else 0

    @cached_property
    def heads(self) -> int:
        return max(attention.heads for attention in self.attentions)

    @cached_property
    def kv_heads(self) -> int:
        return max(attention.kv_heads for attention in self.attentions)

    @property
    def divides_tower(self) -> bool:
        """Or else every rank decodes and encodes all media."""
        return getattr(self.adapter.media, "divides_tower", False)

    @cached_property
    def is_indexed(self) -> bool:
        """A run then keeps the queries where they are, and gathers all keys."""
        return any(attention.indexer for attention in self.attentions)

    @cached_property
    def attentions(self) -> Counter[AttentionShape]:
        """Each kind of attention, and how many layers have it."""
        return Counter(layer.attention for layer in self.layers if layer.attention)


def read_model_config(model: str, trust_remote_code: bool = False) -> PreTrainedConfig:
    """From a folder, a config.json or a hub name."""
    path = Path(model).expanduser()
    if not path.exists() and (path.suffix == ".json" or model.startswith(("/", ".", "~"))):
        raise SequenceParallelError(f"There is no {model}. Give a model's folder, its config.json or its hub name.")
    try:
        name = str(path) if path.exists() else model
        return trained_part(AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code))
    except Exception as error:  # the hub and the configs' validators raise classes of their own
        raise SequenceParallelError(f"Cannot read a model's config from {model}: {error}") from error


def model_from(config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """The model with its language-model head. `options` are those of `from_config`."""
    takes_images = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    # transformers would say the same, but first import every model that it has, to list them.
    if not (takes_images or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "auto_map", None)):
        raise SequenceParallelError(f"Cannot build a language model from a {type(config).__name__}.")
    try:
        return (AutoModelForImageTextToText if takes_images else AutoModelForCausalLM).from_config(config, **options)
    except ValueError as error:
        reason = str(error).splitlines()[0]
        raise SequenceParallelError(f"Cannot build a language model from this config: {reason}") from error


def shape_of(config: PreTrainedConfig, trust_remote_code: bool = False) -> ModelShape:
    with torch.device("meta"):
        model = model_from(config, trust_remote_code=trust_remote_code)
    parts = find_parts(model)
    text, stack = parts.decoder.config, nn.ModuleList(parts.layers)
    configs = [text.per_layer_config[index] if text.is_heterogeneous else text for index in range(len(stack))]
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * len(stack)
    layers = tuple(map(_layer, parts.layers, configs, kinds))
    if not any(layer.attention for layer in layers):
        raise SequenceParallelError(f"{type(model).__name__} has no attention heads, so there is nothing to shard.")
    return ModelShape(
        config=config,
        trust_remote_code=trust_remote_code,
        adapter=registered_adapter(config.model_type) or tested_adapter(config) or Adapter(),
        parameters=_count(model),
        layer_parameters=max(map(_count, stack)),
        active_parameters=sum(layer.active_parameters for layer in layers) + text.vocab_size * text.hidden_size,
        language_parameters=_count(nn.ModuleList([parts.decoder, output_layer(model)])),
        layers=layers,
        layer_types=tuple(kinds),
        hidden=text.hidden_size,
        vocabulary=text.vocab_size,
        layer_embeddings=len(layers) * _config_value(text, "hidden_size_per_layer_input", default=0),
        scales_in_fp32=_scales_in_fp32(parts.layers[0]),
        streams=_config_value(text, "hc_count", default=1),
        tied=getattr(output_layer(model), "weight", None) is model.get_input_embeddings().weight,
        tower=_tower(model) if getattr(config, "vision_config", None) else None,
        divisible_experts=next((module.num_experts for module in divisible_experts(model)), 0),
    )


def _layer(layer: nn.Module, config: PreTrainedConfig, kind: str) -> LayerShape:
    mixers = [child for child in layer.children() if any(isinstance(part, nn.Conv1d) for part in child.children())]
    others = [part for child in layer.children() if child not in mixers for part in child.modules()]
    attention = next((part for part in others if "Attention" in type(part).__name__), None)
    ends = [weight for mixer in mixers for name, weight in mixer.named_parameters() if name in MIXER_OUTPUTS]

    mlp = _config_value(config, "intermediate_size", "ffn_dim", "n_inner", default=4 * config.hidden_size)
    chosen = (
        _config_value(config, "num_experts_per_tok", "top_k_experts", default=1) if _expert_parameters(layer) else 0
    )
    if chosen:
        width = _config_value(config, "moe_intermediate_size", default=mlp)
        shared = width * _config_value(config, "n_shared_experts", default=0)
        mlp = chosen * width + _config_value(config, "shared_expert_intermediate_size", default=shared)
    experts = _config_value(config, "num_local_experts", "num_experts", "n_routed_experts", default=1)
    return LayerShape(
        parameters=_count(layer),
        active_parameters=_count(layer) - _expert_parameters(layer) * (experts - chosen) // experts,
        expert_parameters=_expert_parameters(layer),
        attention=None if attention is None else _attention(attention, config, kind),
        mixer=sum(weight.shape[1] for weight in ends),
        mlp=mlp,
        experts_per_token=chosen,
        norms=sum(bool(re.search("norm|residual", type(child).__name__.lower())) for child in layer.children()),
        routes_in_fp32=any(hasattr(part, "e_score_correction_bias") for part in layer.modules()),
    )


def _attention(module: nn.Module, config: PreTrainedConfig, kind: str) -> AttentionShape:
    heads = config.num_attention_heads
    window = getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
    indexer = indexer_of(module, config)
    if rank := getattr(config, "kv_lora_rank", None):  # keys and values are expanded for every head
        dim = config.qk_nope_head_dim + config.qk_rope_head_dim
        latents = rank + _config_value(config, "q_lora_rank", default=0)
        return AttentionShape(
            heads, heads, dim, config.v_head_dim, window, latents, rank + config.qk_rope_head_dim, indexer
        )
    kv_heads = _config_value(config, "num_key_value_heads", default=heads)
    dim = _config_value(config, "head_dim", default=config.hidden_size // heads)
    norms = {"q_norm": heads, "k_norm": kv_heads, "v_norm": kv_heads}
    normed = sum(count * dim for name, count in norms.items() if getattr(module, name, None) is not None)
    return AttentionShape(
        heads, kv_heads, dim, _config_value(config, "v_head_dim", default=dim), window, normed, 0, indexer
    )


def _scales_in_fp32(layer: nn.Module) -> bool:
    """Seen from what its first norm saves for backward: nothing as narrow as its input."""
    norm: Any = next((x for x in layer.children() if "RMSNorm" in type(x).__name__ and hasattr(x, "weight")), None)
    if norm is None:
        return False
    saved: list[torch.dtype] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype), torch.empty), torch.enable_grad():
        norm.bfloat16()(torch.ones_like(norm.weight, requires_grad=True)[None, None])
    return set(saved) == {torch.float32}


def _tower(model: PreTrainedModel) -> TowerShape | None:
    config, vision, module = model.config, model.config.vision_config, model.get_encoder(modality="image")
    if module is model:
        return None

    def value(*names: str, default: Any) -> Any:
        of_timm = (getattr(vision, "model_args", None) or {}).get(names[0])
        return setting(config, *names) or of_timm or default

    hidden, patch = value("embed_dim", "hidden_size", default=1024), value("patch_size", default=14)
    if tokens := value("mm_tokens_per_image", default=None):
        patches = (vision.image_size // patch) ** 2 / tokens
    else:
        patches = value(*MERGED_SIDE, default=1 / value("downsample_ratio", "pixel_shuffle_ratio", default=1)) ** 2
    return TowerShape(
        parameters=_count(module),
        layers=value("depth", "num_hidden_layers", default=1),
        hidden=hidden,
        mlp=value("intermediate_size", default=4 * hidden),
        patches=patches,
        patch_side=patch,
        pixels=3 * patch**2 * value("temporal_patch_size", default=1),
        outputs=1 + len(getattr(vision, "deepstack_visual_indexes", ())),
    )


def divisible_experts(model: PreTrainedModel) -> list[Any]:
    """Each layer's experts, if transformers has a plan to divide them among ranks."""
    styles = model.ep_plan if model.fsdp_plan else {}
    blocks = [pattern for pattern, style in styles.items() if style == "ep_dispatch_experts"]
    return [module for name, module in model.named_modules() if any(fnmatch(name, block) for block in blocks)]


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _expert_parameters(module: nn.Module) -> int:
    """Without its shared experts."""
    return sum(parameter.numel() for name, parameter in module.named_parameters() if "experts" in name.split("."))


def _config_value(config: PreTrainedConfig, *names: str, default: int) -> int:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value), default)
