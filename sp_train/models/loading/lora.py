"""One rule for where LoRA goes in any family: on the language model's linear layers and on its experts.

Left out are the output layer, the routers, and the layers of a Mamba mixer whose weights its kernels read directly.
"""

import copy
import functools
import logging
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sp_train.compat.loading import gather_token_rows_on_any_device
from sp_train.compat.zero import whole_shape
from sp_train.models.loading.errors import LoadError
from sp_train.models.parts import output_layer

_warn_once = functools.cache(logging.getLogger(__name__).warning)

_ROUTERS = {"gate", "router"}
_READ_BY_MAMBA_KERNELS = ("out_proj", "dt_proj")
# peft adds an expert's adapter to its weight, where these options cannot be had.
_NOT_FOR_EXPERTS = ("lora_dropout", "use_dora", "lora_bias")
_TWO_MATRICES = "gate_up_proj"


def lora_config(model: PreTrainedModel, **fields: Any) -> Any:
    """peft's `LoraConfig` of these `fields`. Unless they name `target_modules`, the targets follow the rule above."""
    from peft import LoraConfig

    if fields.get("target_modules") is not None:
        return LoraConfig(**fields)
    config = LoraConfig(**fields | {"target_modules": [name for name in decoder_linears(model) if _fits(model, name)]})
    if "target_parameters" in fields or not (experts := _expert_weights(model)):
        return config
    obstacles = [name for name in _NOT_FOR_EXPERTS if fields.get(name)]
    if config.init_lora_weights not in (True, False, "gaussian"):
        obstacles.append(f"init_lora_weights={config.init_lora_weights}")
    if obstacles:
        _warn_once(f"The experts get no adapter, since peft cannot give them one with {obstacles[0]}.")
        return config
    config.target_parameters = experts
    if any(name.endswith(_TWO_MATRICES) for name in experts):  # each of the two gets the rank, as peft has it
        config.rank_pattern.setdefault(rf".*\.{_TWO_MATRICES}", 2 * config.r)
        config.alpha_pattern.setdefault(rf".*\.{_TWO_MATRICES}", 2 * config.lora_alpha)
    return config


def add_adapter(model: PreTrainedModel, config: Any, on_meta: bool = False) -> Any:
    """A peft model with a new adapter, to be trained."""
    from peft import get_peft_model

    own = copy.deepcopy(config)
    own.inference_mode, own.base_model_name_or_path = False, None
    if on_meta and hasattr(own, "init_lora_weights"):  # some ways to start an adapter read the base's weights
        own.init_lora_weights = True
    gather_token_rows_on_any_device()
    try:
        adapted = get_peft_model(model, own, low_cpu_mem_usage=on_meta)
    except ValueError as error:
        raise LoadError(f"LoRA does not fit {type(model).__name__}: {error}") from error
    # peft has shortened the names. When it loads the adapter, it would take a bare "gate_proj" for the experts too.
    if isinstance(getattr(config, "target_modules", None), set):
        adapted.active_peft_config.target_modules = config.target_modules
    return adapted


def decoder_linears(model: PreTrainedModel) -> list[str]:
    """The names of the language model's linear layers, without its output layer."""
    inside = {module for module in model.get_decoder().modules() if isinstance(module, nn.Linear | Conv1D)}
    inside.discard(output_layer(model))
    return [name for name, module in model.named_modules() if module in inside]


def token_rows(model: PreTrainedModel, tokens: Sequence[int], trained_whole: Sequence[str]) -> dict[str, list[int]]:
    """peft's `trainable_token_indices` for these tokens, in the input and the output layer."""
    embedding, head = model.get_input_embeddings(), output_layer(model)
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]  # peft follows a tie by itself
    names = [name for name, module in model.named_modules() if module in layers]
    return {name: list(tokens) for name in names if tokens and not name.endswith(tuple(trained_whole))}


def _fits(model: PreTrainedModel, name: str) -> bool:
    parent, _, own = name.rpartition(".")
    in_mamba = all(hasattr(model.get_submodule(parent), weight) for weight in ("A_log", "D"))
    return not (_ROUTERS & set(name.split(".")) or (in_mamba and own in _READ_BY_MAMBA_KERNELS))


def _expert_weights(model: PreTrainedModel) -> list[str]:
    """The ends of the names of the `[experts, any, any]` parameters, such as "experts.down_proj"."""
    names = {
        f"{name.rpartition('.')[2]}.{own}"
        for name, module in model.get_decoder().named_modules()
        if hasattr(module, "num_experts")
        for own, weight in module.named_parameters(recurse=False)
        if len(whole_shape(weight)) == 3
    }
    return sorted(names)
