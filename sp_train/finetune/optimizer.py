"""Which optimizers work on a rank's share of the weights, a learning rate for each part of the model, and Muon."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sp_train.compat.zero import whole_shape
from sp_train.finetune.engine import zero_stage
from sp_train.finetune.parts import parts_of
from sp_train.finetune.recipe import PARTS, ModelPart, Recipe, RecipeError
from sp_train.models.parts import output_layer

MUON = "muon"
ADAMW = ("adamw_torch_fused", "adamw_torch")
ON_FSDP_SHARDS = (*ADAMW, "sgd")
# These treat each element alone, so ZeRO's flat partitions suit them. The 8-bit ones round their state by blocks.
ON_ZERO_PARTITIONS = (
    *(*ON_FSDP_SHARDS, "adagrad", "rmsprop", "lion_32bit", "paged_adamw_32bit"),
    *("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"),
)
_DEEPSPEEDS_OWN = ("adam", "adamw", "adagrad", "lion", "sgd")


def choose_optimizer(recipe: Recipe, training: dict[str, Any], config: dict[str, Any] | None) -> str:
    """The optimizer's name. Refuses one that the engine would not run exactly, and readies `config` for it."""
    name = training.get("optim", ADAMW[0])
    name = getattr(name, "value", name)
    if config is None:
        if name not in ON_FSDP_SHARDS:
            raise RecipeError(f"ep_size cannot be used with optim={name}. Use one of {', '.join(ON_FSDP_SHARDS)}.")
        return name

    if recipe.learning_rates and config.keys() & {"optimizer", "scheduler"}:
        raise RecipeError('Under --learning-rates, the DeepSpeed config can have no "optimizer" and no "scheduler".')
    if "optimizer" in config:
        own = config["optimizer"].get("type", "")
        if own.lower() not in _DEEPSPEEDS_OWN or name not in ADAMW:
            raise RecipeError(
                f'The DeepSpeed config\'s "optimizer" ({own}) takes the place of --optim, and must be one of '
                f"{', '.join(_DEEPSPEEDS_OWN)}. Leave it out, and choose with --optim alone."
            )
        return own
    if name == MUON:
        if training["max_grad_norm"]:
            raise RecipeError("DeepSpeed would clip Muon's updates, and not its gradients. Leave out max_grad_norm.")
        if zero_stage(config):
            config["zero_optimization"]["reduce_scatter"] = False  # a matrix is orthogonalized whole, on one rank
    elif name not in ON_ZERO_PARTITIONS and (name, zero_stage(config)) != ("adafactor", 0):
        raise RecipeError(
            f"optim={name} has not been shown to work on ZeRO's flat partitions, where an optimizer sees no matrices. "
            f"Use one of {', '.join((*ON_ZERO_PARTITIONS, MUON))}, or adafactor with ZeRO stage 0."
        )
    return name


def customized(stock: Optimizer, model: PreTrainedModel, name: str, rates: Mapping[ModelPart, float]) -> Optimizer:
    """The Trainer's optimizer, before its first step, with the parts' `rates`, and with Muon if `name` asks for it."""
    if rates:
        parts = parts_of(model)
        stock.param_groups[:] = [
            group | {"params": own, "lr": rates.get(part, group["lr"])}
            for part in reversed(PARTS)  # the first group's rate is logged
            for group in stock.param_groups
            if (own := [weight for weight in group["params"] if parts[weight] == part])
        ]
    return _muon(stock.param_groups, model) if name == MUON else stock


def _muon(groups: list[dict[str, Any]], model: PreTrainedModel) -> Optimizer:
    """DeepSpeed's, for which ZeRO puts each matrix together. Updates have the size of AdamW's, so its rates suit."""
    from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam  # slow to import

    matrices = _hidden_matrices(model)
    for_adamw, for_muon = [], []
    for group in groups:
        by_width = defaultdict(list)
        for weight in group["params"]:
            weight.use_muon = weight in matrices
            by_width[whole_shape(weight)[-1] if weight.use_muon else 0].append(weight)
        if others := by_width.pop(0, None):
            kept = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay")}
            for_adamw.append(kept | {"params": others, "use_muon": False})
        for width, weights in by_width.items():
            # DeepSpeed scales an update by sqrt(max(1, rows / width)). With this, by 0.2 sqrt(max(rows, width)).
            scale = 0.2 * math.sqrt(width)
            rates = {"lr": group["lr"] * scale, "weight_decay": group["weight_decay"] / scale}
            for_muon.append(rates | {"params": weights, "use_muon": True, "ns_method": "standard"})
    return MuonWithAuxAdam([*for_adamw, *for_muon])


def _hidden_matrices(model: PreTrainedModel) -> set[torch.Tensor]:
    """The weights of linear layers and of experts, without the output layer's."""
    found = {module.weight for module in model.modules() if isinstance(module, nn.Linear | Conv1D)}
    for module in model.modules():
        if hasattr(module, "num_experts"):
            found |= {weight for weight in module.parameters(recurse=False) if len(whole_shape(weight)) == 3}
    return found - set(output_layer(model).parameters())
