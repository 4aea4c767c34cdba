"""Loads the model for training: quantized or divided if need be, with its adapter, and with some parts frozen."""

import importlib.util
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.distributed import DistributedConfig
from transformers.integrations import is_deepspeed_zero3_enabled

from sp_train.comm.device import current_device
from sp_train.finetune.experts import divide_adapter
from sp_train.finetune.parts import check_parts, freeze, log_trained, modules_of
from sp_train.finetune.recipe import Recipe, RecipeError, lora_fields
from sp_train.models.loading.lora import add_adapter, decoder_linears, lora_config, token_rows
from sp_train.models.loading.source import ModelSource
from sp_train.validation import refuse_unknown


def trains_adapter(recipe: Recipe, source: ModelSource) -> bool:
    return recipe.lora is not None or recipe.qlora is not None or source.adapter is not None


def starts_as_its_base(recipe: Recipe, source: ModelSource) -> bool:
    """Whether switching the adapter off gives, at any step, the model that the run started from."""
    fields = recipe.lora or {}
    leaves_base = fields.get("bias", "none") == "none" and fields.get("init_lora_weights", True) in (True, "gaussian")
    return trains_adapter(recipe, source) and source.adapter is None and leaves_base


def adapter_config(recipe: Recipe, source: ModelSource, new_tokens: Sequence[int] = ()) -> Any:
    """peft's config of the adapter that the run trains, or None if it trains the model itself."""
    if source.adapter:
        source.adapter.refuse_other(recipe.lora)
        return source.adapter.config
    if not trains_adapter(recipe, source):
        return None
    fields = dict(recipe.lora or lora_fields({}))
    # A tower or a projector with a learning rate of its own is trained whole, and saved with the adapter.
    if whole := modules_of(source.skeleton, recipe.learning_rates.keys() - {"language_model"}):
        fields["modules_to_save"] = [*(fields.get("modules_to_save") or ()), *whole]
    if rows := token_rows(source.skeleton, new_tokens, fields.get("modules_to_save") or ()):
        fields.setdefault("trainable_token_indices", rows)
    return lora_config(source.skeleton, **fields)


def trainable_skeleton(recipe: Recipe, source: ModelSource) -> nn.Module:
    """What `load_model` will give, but with no weights. It refuses what that would refuse."""
    model = adapted = source.new_skeleton(attn_implementation=recipe.attention)
    check_parts(recipe, model)
    if recipe.qlora is not None:
        _quantization(recipe.qlora, model, torch.float32)
    if config := adapter_config(recipe, source):
        adapted = add_adapter(model, config, on_meta=True)
    freeze(recipe, model)
    return adapted


def load_model(recipe: Recipe, source: ModelSource, adapter: Any, dtype: torch.dtype) -> nn.Module:
    """`adapter` is what `adapter_config` gives. The layers compute in `dtype`."""
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": recipe.attention}
    if recipe.ep_size > 1:  # each rank reads only its shards
        division = {"fsdp_size": dist.get_world_size(), "ep_size": recipe.ep_size}
        is_mixed = dtype == torch.bfloat16 and not adapter  # shards that are trained are the optimizer's master copy
        options["distributed_config"] = DistributedConfig(**division, fsdp_mixed_precision=is_mixed)
        options["dtype"] = torch.float32 if is_mixed else dtype
    if recipe.qlora is not None:
        options["quantization_config"] = _quantization(recipe.qlora, source.skeleton, dtype)
        options["device_map"] = None if is_deepspeed_zero3_enabled() else {"": current_device()}
    model = adapted = source.load_base(**options)
    if recipe.ep_size > 1:
        model.tp_plan = {}  # peft would take any device mesh for tensor parallelism, and follow this plan
    if adapter:
        adapted = source.adapter.attach(model, trainable=True) if source.adapter else add_adapter(model, adapter)
    freeze(recipe, model)
    log_trained(model)
    if adapter and recipe.ep_size > 1:
        divide_adapter(adapted)
    return adapted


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
