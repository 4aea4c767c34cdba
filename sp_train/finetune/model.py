"""Loads the model, and chooses what of it is trained."""

import os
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

from sp_train.finetune.recipe import Recipe, RecipeError


def read_model_config(recipe: Recipe) -> PreTrainedConfig:
    try:
        config = AutoConfig.from_pretrained(recipe.model, trust_remote_code=recipe.trust_remote_code)
    except (OSError, ValueError) as error:
        raise RecipeError(f"Cannot load the model {recipe.model}: {error}") from error
    if recipe.freeze_vision and not _sees_images(config):
        raise RecipeError(f"{recipe.model} has no vision tower to freeze. Pass --no-freeze-vision, or leave it out.")
    return config


def load_model(recipe: Recipe, config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    auto_class = AutoModelForImageTextToText if _sees_images(config) else AutoModelForCausalLM
    model = auto_class.from_pretrained(
        recipe.model,
        dtype=dtype,
        attn_implementation=recipe.attention,
        trust_remote_code=recipe.trust_remote_code,
        # By default transformers fetches kernels from the hub on a GPU, and fails on a node that cannot reach it.
        use_kernels=None if "USE_HUB_KERNELS" in os.environ else False,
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
