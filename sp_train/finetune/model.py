"""Loads the model, and chooses what of it is trained."""

import copy
import importlib.util
import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.distributed import DistributedConfig
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import has_file

from sp_train.comm.device import current_device
from sp_train.finetune.base_trainer import transpose_shards_only_if_need_be
from sp_train.finetune.lora import BaseChanges, SavedAdapter, add_lora, decoder_linears
from sp_train.finetune.overrides import overridden
from sp_train.finetune.recipe import Recipe, RecipeError, lora_fields
from sp_train.models.parts import trained_part
from sp_train.validation import refuse_unknown


@dataclass(frozen=True)
class ModelSource:
    """What `--model` names: a model, or an adapter and its base. Reading it loads no weights."""

    base: str
    adapter: SavedAdapter | None
    changes: BaseChanges
    config: PreTrainedConfig  # with the overrides
    skeleton: PreTrainedModel  # the base model on the meta device
    trust_remote_code: bool

    @classmethod
    def read(
        cls, name: str, trust_remote_code: bool, overrides: dict[str, Any] | None = None, base: str | None = None
    ) -> "ModelSource":
        """`base` takes the place of the one that an adapter names."""
        name, adapter = _absolute(name), None
        try:
            adapter = SavedAdapter.find(name)
            base = _absolute(base or adapter.config.base_model_name_or_path or "") if adapter else name
            config = trained_part(AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code))
        except (OSError, ValueError) as error:
            what = f"{base}, the base_model_name_or_path of the adapter {name}" if adapter else f"the model {name}"
            raise RecipeError(f"Cannot load {what}: {str(error).splitlines()[0]}") from error
        changes = adapter.base_changes if adapter else BaseChanges()
        if overrides and [overrides] != changes.config_overrides[-1:]:
            changes = replace(changes, config_overrides=[*changes.config_overrides, overrides])
        own = config
        for each in changes.config_overrides:
            config = overridden(config, each)
        skeleton = _skeleton(config, trust_remote_code)
        if overrides:
            _refuse_other_shapes(skeleton, _skeleton(own, trust_remote_code))
        return cls(base, adapter, changes, config, skeleton, trust_remote_code)

    @property
    def processor_name(self) -> str:
        """An adapter's own processor may have new tokens or another chat template."""
        return self.adapter.name if self.adapter and has_file(self.adapter.name, "tokenizer_config.json") else self.base

    def with_tokens(self, new_tokens: Sequence[int]) -> "ModelSource":
        if not new_tokens:
            return self
        if self.adapter:
            raise RecipeError(
                f"The adapter {self.adapter.name} has no rows for new tokens. Run `sp-train merge`, and add them to "
                "the result."
            )
        return replace(self, changes=replace(self.changes, vocab_size=max(new_tokens) + 1))

    def load_base(self, **options: Any) -> PreTrainedModel:
        """`options` are those of `from_pretrained`. The rows of new tokens start near the mean of the others."""
        model = _auto_class(self.config).from_pretrained(
            self.base,
            config=copy.deepcopy(self.config),
            trust_remote_code=self.trust_remote_code,
            # By default transformers fetches kernels from the hub on a GPU, and fails on a node that cannot reach it.
            use_kernels=None if "USE_HUB_KERNELS" in os.environ else False,
            **options,
        )
        if (self.changes.vocab_size or 0) > model.get_input_embeddings().num_embeddings:  # many have rows to spare
            model.resize_token_embeddings(self.changes.vocab_size)
        return model


def trains_adapter(recipe: Recipe, source: ModelSource) -> bool:
    return recipe.lora is not None or recipe.qlora is not None or source.adapter is not None


def starts_as_its_base(recipe: Recipe, source: ModelSource) -> bool:
    """Whether switching the adapter off gives, at any step, the model that the run started from."""
    fields = recipe.lora or {}
    leaves_base = fields.get("bias", "none") == "none" and fields.get("init_lora_weights", True) in (True, "gaussian")
    return trains_adapter(recipe, source) and source.adapter is None and leaves_base


def trainable_skeleton(recipe: Recipe, source: ModelSource) -> nn.Module:
    """What `load_model` will give, but with no weights. It refuses what that would refuse."""
    model = adapted = _skeleton(source.config, source.trust_remote_code, attn_implementation=recipe.attention)
    if recipe.qlora is not None:
        _quantization(recipe.qlora, model, torch.float32)
    if source.adapter:
        from peft import get_peft_model

        source.adapter.refuse_other(recipe.lora)
        config = replace(source.adapter.config, inference_mode=False)
        if source.changes.vocab_size:
            model.resize_token_embeddings(source.changes.vocab_size, mean_resizing=False)
        adapted = get_peft_model(model, config, low_cpu_mem_usage=True)
    elif trains_adapter(recipe, source):
        # Some ways to start an adapter read the base's weights.
        adapted = add_lora(model, (recipe.lora or lora_fields({})) | {"init_lora_weights": True})
    if recipe.freeze_vision:
        _freeze_towers(model)
    return adapted


def load_model(recipe: Recipe, source: ModelSource, dtype: torch.dtype, new_tokens: Sequence[int]) -> nn.Module:
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": recipe.attention}
    if recipe.ep_size > 1:  # each rank reads only its shards, which are the optimizer's master copy too
        division = {"fsdp_size": dist.get_world_size(), "ep_size": recipe.ep_size}
        options["distributed_config"] = DistributedConfig(**division, fsdp_mixed_precision=dtype == torch.bfloat16)
        options["dtype"] = torch.float32
    if recipe.qlora is not None:
        options["quantization_config"] = _quantization(recipe.qlora, source.skeleton, dtype)
        options["device_map"] = None if is_deepspeed_zero3_enabled() else {"": current_device()}
    transpose_shards_only_if_need_be()
    model = adapted = source.load_base(**options)
    if source.adapter:
        adapted = source.adapter.attach(model, trainable=True)
    elif trains_adapter(recipe, source):
        adapted = add_lora(model, recipe.lora or lora_fields({}), new_tokens)
    if recipe.freeze_vision:  # after LoRA, whose targets may reach into the tower
        _freeze_towers(model)
    return adapted


def _auto_class(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModelForCausalLM


def _skeleton(config: PreTrainedConfig, trust_remote_code: bool, **options: Any) -> PreTrainedModel:
    try:
        with torch.device("meta"):
            auto_class = _auto_class(config)
            return auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code, **options)
    except (ValueError, KeyError) as error:
        reason = str(error).splitlines()[0]
        raise RecipeError(f"Cannot build {config.name_or_path} as a language model: {reason}") from error


def _refuse_other_shapes(changed: nn.Module, own: nn.Module) -> None:
    saved = dict(own.named_parameters())
    for name, parameter in changed.named_parameters():
        if name not in saved or saved[name].shape != parameter.shape:
            raise RecipeError(f"With config_overrides, the model's weights have no {name} of {tuple(parameter.shape)}.")


def _freeze_towers(model: PreTrainedModel) -> None:
    if _auto_class(model.config) is AutoModelForCausalLM:
        raise RecipeError(f"{model.name_or_path} has no vision tower to freeze. Pass --no-freeze-vision.")
    if (tower := model.get_encoder(modality="image")) is model:
        raise RecipeError(f"Cannot tell which part of {type(model).__name__} is its vision tower, to freeze it.")
    tower.requires_grad_(False)
    if (audio := getattr(model.base_model, "audio_tower", None)) is not None:
        audio.requires_grad_(False)


def _quantization(fields: dict[str, Any], skeleton: PreTrainedModel, dtype: torch.dtype) -> BitsAndBytesConfig:
    """The QLoRA paper's settings, for the language model's linear layers. The towers and the output layer stay."""
    if not importlib.util.find_spec("bitsandbytes"):
        raise RecipeError("QLoRA needs bitsandbytes. Run `pip install bitsandbytes`.")
    known = [name for name in inspect.signature(BitsAndBytesConfig).parameters if name != "kwargs"]
    refuse_unknown(fields, known, '"qlora:"', error=RecipeError)
    inside = set(decoder_linears(skeleton))
    linears = [name for name, module in skeleton.named_modules() if isinstance(module, nn.Linear)]
    defaults = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": dtype,
        "bnb_4bit_quant_storage": dtype,  # ZeRO-3 partitions parameters of one type only
        "llm_int8_skip_modules": [name for name in linears if name not in inside],
    }
    try:
        return BitsAndBytesConfig(**defaults | fields)
    except (TypeError, ValueError, AttributeError) as error:
        raise RecipeError(f'"qlora:" is not valid: {error}') from error


def _absolute(name: str) -> str:
    """An adapter notes its base by this name, and is used from other folders."""
    path = Path(name).expanduser()
    return str(path.absolute()) if name and path.exists() else name
