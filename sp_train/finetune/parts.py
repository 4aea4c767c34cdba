"""The three parts of a multimodal model, each of which can be frozen or have a learning rate of its own."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from torch import nn
from transformers import PreTrainedModel

from sp_train.compat.patching import intercept
from sp_train.compat.zero import whole_shape
from sp_train.finetune.recipe import PARTS, ModelPart, Recipe, RecipeError
from sp_train.models.media.encoding import batch_norms
from sp_train.models.parts import output_layer

logger = logging.getLogger(__name__)

_PROJECTOR = re.compile(r"merger|projector|connector|^(output_)?proj\d?$")  # Qwen-VL and others keep it in the tower
_ADAPTER_WEIGHT = re.compile(r"\.lora_.*")


def parts_of(model: PreTrainedModel) -> dict[nn.Parameter, ModelPart]:
    """Each parameter's part. The towers are those for images and for audio, and the projector is all the rest."""
    parts: dict[nn.Parameter, ModelPart] = dict.fromkeys(model.parameters(), "projector")
    for module in (model.get_decoder(), model.get_input_embeddings(), output_layer(model)):
        parts |= dict.fromkeys(module.parameters(), "language_model")
    for tower in _towers(model):
        parts |= dict.fromkeys(tower.parameters(), "tower")
        for name, child in tower.named_children():
            if _PROJECTOR.search(name):
                parts |= dict.fromkeys(child.parameters(), "projector")
    return parts


def check_parts(recipe: Recipe, model: PreTrainedModel) -> None:
    present, name = set(parts_of(model).values()), type(model).__name__
    if recipe.freeze_vision and "tower" not in present:
        raise RecipeError(f"{name} has no vision tower to freeze. Pass --no-freeze-vision.")
    for part in (*recipe.freeze, *recipe.learning_rates):
        # With no tower to tell it from, "the rest" may be anything.
        if part != "language_model" and not {part, "tower"} <= present:
            raise RecipeError(f"Found no {part} in {name}. Leave it out of --freeze and --learning-rates.")


def freeze(recipe: Recipe, model: PreTrainedModel) -> None:
    """Call it after an adapter is added, whose targets may reach into any part."""
    parts = parts_of(model)
    for parameter, part in parts.items():
        if part in recipe.freeze:
            parameter.requires_grad_(False)
    if recipe.freeze_vision:
        for tower in _towers(model):
            tower.requires_grad_(False)
    freeze_batch_statistics(model)
    trained = {part for parameter, part in parts.items() if parameter.requires_grad}
    if not trained:
        raise RecipeError("Every weight is frozen, so there is nothing to train. Leave a part out of --freeze.")
    if untrained := recipe.learning_rates.keys() - trained:
        part = min(untrained)
        raise RecipeError(f"The {part} has a learning rate, but none of its weights is trained. Leave out one of them.")


def freeze_batch_statistics(model: PreTrainedModel) -> None:
    """A tower's batch norms keep their running statistics, or a sample's features would depend on its neighbours."""
    for norm in batch_norms(list(_towers(model))):
        intercept(norm.eval(), _stay_in_eval_mode, "train")


def _stay_in_eval_mode(module: nn.Module, train: Callable[[bool], nn.Module], mode: bool = True) -> nn.Module:
    return train(False)


def modules_of(model: PreTrainedModel, wanted: Collection[ModelPart]) -> list[str]:
    """The names of the outermost modules that hold these parts' weights themselves: peft's `modules_to_save`."""
    parts, names = parts_of(model), list[str]()
    for name, module in model.named_modules():
        holds = any(parts[weight] in wanted for weight in module.parameters(recurse=False))
        if holds and not name.startswith(tuple(f"{outer}." for outer in names)):
            names.append(name)
    return names


def log_trained(model: PreTrainedModel) -> None:
    parts, trained, whole = parts_of(model), Counter[ModelPart](), Counter[ModelPart]()
    adapted = set()
    for name, parameter in model.named_parameters():
        whole[parts[parameter]] += whole_shape(parameter).numel()
        if parameter.requires_grad:
            trained[parts[parameter]] += whole_shape(parameter).numel()
            if _ADAPTER_WEIGHT.search(name):
                adapted.add(_ADAPTER_WEIGHT.sub("", name).removesuffix(".base_layer").rpartition(".")[2])
    counts = [f"{trained[part]:,} of the {part}'s {whole[part]:,}" for part in PARTS if whole[part]]
    targets = f" LoRA is on {', '.join(sorted(adapted))}." if adapted else ""
    logger.info("Training these weights: %s.%s", ", ".join(counts).replace("_", " "), targets)


def _towers(model: PreTrainedModel) -> Iterator[nn.Module]:
    for modality in ("image", "audio"):
        if (tower := model.get_encoder(modality=modality)) not in (None, model, model.base_model):
            yield tower
