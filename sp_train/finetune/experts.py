"""What does not go with divided experts. All of it is refused before any weights load."""

from typing import Any

import torch.distributed as dist

from sp_train.finetune.model import trains_adapter
from sp_train.finetune.recipe import Recipe, RecipeError
from sp_train.models.loading.source import ModelSource
from sp_train.planning.experts import check_ep_size
from sp_train.planning.shape import ModelShape
from sp_train.settings import current_settings

OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "sgd")  # those shown to be exact on shards, and to resume


def check_division(recipe: Recipe, source: ModelSource, shape: ModelShape, training: dict[str, Any]) -> None:
    if recipe.ep_size == 1:
        return
    check_ep_size(shape, recipe.ep_size, dist.get_world_size())
    optimizer = training.get("optim", OPTIMIZERS[0])
    optimizer = getattr(optimizer, "value", optimizer)
    obstacles = {
        "LoRA or QLoRA: FSDP2 would leave the adapter out. Use --deepspeed zero3": trains_adapter(recipe, source),
        "tiled_layers: ranks have unequally many tiles, and all must exchange tokens together. Leave that out": (
            current_settings().tiled_layers
        ),
        "fp16: FSDP2 has no loss scale here. Use bf16": training.get("fp16"),
        f"optim={optimizer}. Use one of {', '.join(OPTIMIZERS)}": optimizer not in OPTIMIZERS,
        "torch_compile, which is not shown to be exact with it. Leave that out": any(
            value for name, value in training.items() if name.startswith("torch_compile")
        ),
        "load_best_model_at_end under save_only_model: it reads the shards. Leave out one of the two": (
            training.get("load_best_model_at_end") and training.get("save_only_model")
        ),
        "quantized weights. Start from the model in bf16": getattr(source.config, "quantization_config", None),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise RecipeError(f"ep_size={recipe.ep_size} cannot be used with {obstacle}.")


def check_new_tokens(recipe: Recipe, source: ModelSource) -> None:
    rows = source.skeleton.get_input_embeddings().num_embeddings
    if recipe.ep_size > 1 and (needed := source.changes.vocab_size or 0) > rows:
        raise RecipeError(
            f"The new tokens need {needed:,} rows of embeddings, and under ep_size the model's {rows:,} cannot grow. "
            "Call resize_token_embeddings on the model, save it, and start from that."
        )
