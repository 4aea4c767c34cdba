"""The dimensions and parameter counts of a model, read from a copy of it that has no weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from sp_train.errors import SequenceParallelError
from sp_train.models.adapters import Adapter, registered_adapter
from sp_train.models.families import tested_adapter
from sp_train.models.parts import find_parts


@dataclass(frozen=True)
class Tower:
    parameters: int
    layers: int
    hidden: int
    mlp: int
    patches: float  # for each token that the language model sees
    pixels: int  # values in a patch
    outputs: int  # sets of features that it hands to the language model


@dataclass(frozen=True)
class Shape:
    config: Any  # the language model's
    adapter: Adapter
    parameters: int
    layer_parameters: int  # of the largest layer
    active_parameters: int  # that one token meets in the layers and the output layer
    linears: tuple[tuple[int, int], ...]  # (inputs, outputs) of every linear layer that LoRA adapts
    layers: int
    attention_layers: int
    hidden: int
    heads: int
    kv_heads: int
    dim: int
    mlp: int  # for a mixture of experts, the summed width of those that a token is sent to
    experts_per_token: int  # 0 for a dense model
    vocabulary: int
    norms: int  # on the residual stream, in each layer
    head_norms: bool  # on q and k
    tower: Tower | None


def read_config(model: str, trust_remote_code: bool = False) -> Any:
    """From a folder, a config.json or a hub name."""
    path = Path(model).expanduser()
    if not path.exists() and (path.suffix == ".json" or model.startswith(("/", ".", "~"))):
        raise SequenceParallelError(f"There is no {model}. Give a model's folder, its config.json or its hub name.")
    try:
        return AutoConfig.from_pretrained(str(path) if path.exists() else model, trust_remote_code=trust_remote_code)
    except Exception as error:  # the hub and the configs' validators raise classes of their own
        raise SequenceParallelError(f"Cannot read a model's config from {model}: {error}") from error


def shape_of(config: Any, trust_remote_code: bool = False) -> Shape:
    sees_images = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = AutoModelForImageTextToText if sees_images else AutoModelForCausalLM
    try:
        with torch.device("meta"):
            model = auto.from_config(config, trust_remote_code=trust_remote_code)
    except ValueError as error:
        reason = str(error).splitlines()[0]
        raise SequenceParallelError(f"Cannot build a language model from this config: {reason}") from error
    parts = find_parts(model)
    text, layers = parts.decoder.config, parts.layers
    if not (heads := getattr(text, "num_attention_heads", None)):
        raise SequenceParallelError(f"{type(model).__name__} has no attention heads, so there is nothing to shard.")

    chosen = _first(text, "num_experts_per_tok", default=0)
    experts = _first(text, "num_local_experts", "num_experts", "n_routed_experts", default=0)
    mlp = _first(text, "intermediate_size", "ffn_dim", "n_inner", default=4 * text.hidden_size)
    stack = nn.ModuleList(layers)
    routed = sum(parameter.numel() for name, parameter in stack.named_parameters() if ".experts." in name)
    idle = routed - routed * chosen // experts if experts else 0
    kinds = getattr(text, "layer_types", None) or ()
    return Shape(
        config=text,
        adapter=registered_adapter(config.model_type) or tested_adapter(config) or Adapter(),
        parameters=_count(model),
        layer_parameters=max(map(_count, layers)),
        active_parameters=_count(stack) - idle + text.vocab_size * text.hidden_size,
        linears=tuple((m.in_features, m.out_features) for m in stack.modules() if isinstance(m, nn.Linear)),
        layers=len(layers),
        attention_layers=len(layers) - sum(kind == "linear_attention" for kind in kinds),
        hidden=text.hidden_size,
        heads=heads,
        kv_heads=_first(text, "num_key_value_heads", default=heads),
        dim=_first(text, "head_dim", default=text.hidden_size // heads),
        mlp=chosen * _first(text, "moe_intermediate_size", default=mlp) if routed else mlp,
        experts_per_token=chosen if routed else 0,
        vocabulary=text.vocab_size,
        norms=sum("norm" in type(child).__name__.lower() for child in layers[-1].children()),
        head_norms=any(name.endswith("q_norm") for name, _ in layers[-1].named_modules()),
        tower=_tower(model) if getattr(config, "vision_config", None) else None,
    )


def _tower(model: Any) -> Tower | None:
    config, vision, module = model.config, model.config.vision_config, model.get_encoder(modality="image")
    if module is model:
        return None
    hidden, patch = _first(vision, "embed_dim", default=vision.hidden_size), _first(vision, "patch_size", default=14)
    if tokens := getattr(config, "mm_tokens_per_image", None):
        patches = (vision.image_size // patch) ** 2 / tokens
    elif ratio := getattr(config, "downsample_ratio", None):
        patches = ratio**-2
    else:
        patches = _first(vision, "spatial_merge_size", default=_first(config, "scale_factor", default=1)) ** 2
    return Tower(
        parameters=_count(module),
        layers=_first(vision, "depth", "num_hidden_layers", default=1),
        hidden=hidden,
        mlp=_first(vision, "intermediate_size", default=4 * hidden),
        patches=patches,
        pixels=3 * patch**2 * _first(vision, "temporal_patch_size", default=1),
        outputs=1 + len(getattr(vision, "deepstack_visual_indexes", ())),
    )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _first(config: Any, *names: str, default: int) -> int:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value), default)
