"""Loads the model and its processor, and chooses what is trained."""

import re
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

from sp_train.finetune.data import load_processor
from sp_train.finetune.recipe import Recipe, RecipeError, merged, refuse_unknown


def read_model_config(recipe: Recipe) -> PreTrainedConfig:
    try:
        config = AutoConfig.from_pretrained(recipe.model, trust_remote_code=recipe.trust_remote_code)
    except (OSError, ValueError) as error:
        raise RecipeError(f"Cannot load the model {recipe.model}: {error}") from error
    if recipe.freeze_vision and not _sees_images(config):
        raise RecipeError(f"{recipe.model} has no vision tower to freeze. Pass --no-freeze-vision, or leave it out.")
    return config


def adjusted_processor(recipe: Recipe) -> Any:
    """The model's processor with the recipe's changes. They are saved with the model, so inference gets them too."""
    processor = load_processor(recipe.model, trust_remote_code=recipe.trust_remote_code)
    refuse_unknown(recipe.processor, ("image_processor", "video_processor"), '"processor:"')
    for name, changes in recipe.processor.items():
        if (part := getattr(processor, name, None)) is None:
            raise RecipeError(f'{recipe.model} has no {name}. Remove it from "processor:".')
        settings = part.to_dict()
        refuse_unknown(changes, [*settings, *part.valid_kwargs.__annotations__], f'"{name}:"')
        setattr(processor, name, type(part).from_dict(merged(settings, changes)))
    return processor


def load_model(recipe: Recipe, config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    auto_class = AutoModelForImageTextToText if _sees_images(config) else AutoModelForCausalLM
    model = auto_class.from_pretrained(
        recipe.model, dtype=dtype, attn_implementation=recipe.attention, trust_remote_code=recipe.trust_remote_code
    )
    tower = model.get_encoder(modality="image")
    if recipe.lora is not None:
        from peft import LoraConfig, get_peft_model

        try:
            adapted = get_peft_model(model, LoraConfig(**{"target_modules": _linear_layers(model)} | recipe.lora))
        except ValueError as error:
            raise RecipeError(f"LoRA does not fit {recipe.model}: {error}") from error
    if recipe.freeze_vision:  # after LoRA, whose targets may reach into the tower
        if tower is model:
            raise RecipeError(f"Cannot tell which part of {type(model).__name__} is its vision tower, to freeze it.")
        tower.requires_grad_(False)
    return model if recipe.lora is None else adapted


def _sees_images(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _linear_layers(model: PreTrainedModel) -> str:
    """A pattern for the language model's linear layers. peft's "all-linear" would take the vision tower's too."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    inside = {module for module in decoder.modules() if isinstance(module, torch.nn.Linear | Conv1D)} - {head}
    names = {re.sub(r"\b\d+\b", r"\\d+", re.escape(name)) for name, module in model.named_modules() if module in inside}
    return "|".join(sorted(names))
