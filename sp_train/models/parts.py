"""Finds the parts of a transformers model."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from sp_train.compat.transformers import ATTENTION_NAMES, attention_name
from sp_train.errors import UnsupportedModelError


@dataclass(frozen=True)
class ModelParts:
    model: PreTrainedModel  # with its head, if it has one
    backbone: PreTrainedModel  # ids and pixels in, hidden states out
    decoder: PreTrainedModel  # the language model inside it, or the same
    layers: tuple[nn.Module, ...]


def find_sharded(model: nn.Module) -> PreTrainedModel | None:
    """The outermost transformers model with an `sp_` attention name, inside any wrappers: peft, DDP, an engine."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and strategy_of(module):
            return module
    return None


def strategy_of(model: PreTrainedModel) -> str | None:
    return ATTENTION_NAMES.get(attention_name(model.config.get_text_config()) or "")


def output_layer(model: nn.Module) -> Any:
    """None if it has none. Nemotron Omni leaves it to the language model inside, and does not name it."""
    inside = (child for child in model.children() if isinstance(child, PreTrainedModel) and child.can_generate())
    layers = (part.get_output_embeddings() for part in (model, *inside))  # type: ignore[operator]
    return next((layer for layer in layers if layer is not None), None)


def is_checkpointed(layer: nn.Module) -> bool:
    return layer.training and bool(getattr(layer, "gradient_checkpointing", False))


def find_parts(model: PreTrainedModel) -> ModelParts:
    name, text = type(model).__name__, model.config.get_text_config()
    if getattr(model.config, "is_encoder_decoder", False):
        raise UnsupportedModelError(f"{name} is an encoder-decoder model. Load it with another attention name.")
    # Innermost last. Wrappers often copy the text configuration, so it is known by its class.
    decoders = [m for m in model.modules() if isinstance(m, PreTrainedModel) and type(m.config) is type(text)]
    for decoder in reversed(decoders):
        stacks = [stack for stack in _stacks(decoder) if len(stack) >= getattr(text, "num_hidden_layers", 1)]
        if stacks:
            layers = tuple(map(_unwrapped, stacks[0]))[: getattr(text, "num_hidden_layers", None)]
            base = next((m for m in model.base_model.modules() if isinstance(m, PreTrainedModel)), model.base_model)
            encloses = base is not model and any(module is decoder for module in base.modules())
            return ModelParts(model, base if encloses or not model.can_generate() else decoder, decoder, layers)
    raise UnsupportedModelError(f"Found no stack of decoder layers in {name}. Load it with another attention name.")


def _unwrapped(layer: nn.Module) -> nn.Module:
    """The layer inside an engine's wrapper, or a user's."""
    inside = [part for part in layer.modules() if isinstance(part, GradientCheckpointingLayer)]
    return inside[0] if len(inside) == 1 else layer


def _stacks(decoder: nn.Module) -> list[nn.ModuleList]:
    """Lists of modules that have parts of their own, outermost first."""
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    return [modules for modules in lists if len(modules) and all(any(True for _ in m.children()) for m in modules)]


def trained_part(config: PreTrainedConfig) -> PreTrainedConfig:
    """Of a published Omni model, the thinker. The rest only turns its answers into speech."""
    thinker = getattr(config, "thinker_config", config)
    thinker.name_or_path = config.name_or_path
    return thinker
