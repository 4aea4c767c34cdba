"""What `sp-train plan` reads from a recipe: the job, its longest micro-batch, and how the recipe would run it."""

import glob
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sp_train.data import load_processor, prepare_data
from sp_train.data.dataset import IndexedRows
from sp_train.finetune.engine import engine_config, zero_stage
from sp_train.finetune.recipe import Recipe, RecipeError, lora_fields
from sp_train.models.loading.adapter import SavedAdapter
from sp_train.planning.job import Job, ZeroOptions
from sp_train.planning.search import Option, as_configured
from sp_train.settings import Settings, parse_settings


class MicroBatch(NamedTuple):
    """The longest that a group would be given."""

    tokens: int
    has_media: bool
    origin: str  # in words


def settings_of(recipe: Recipe) -> Settings:
    given = recipe.sp_train | ({} if recipe.size is None else {"size": recipe.size})
    if recipe.training.get("full_determinism"):
        given.setdefault("deterministic", True)
    return parse_settings(engine_config(recipe.deepspeed) if recipe.ep_size == 1 else {}, given)


def base_and_lora(recipe: Recipe) -> tuple[str, dict[str, Any] | None]:
    """The model whose config counts, and the fields of the `LoraConfig` that is trained on it, if one is."""
    folder = Path(recipe.model).expanduser()
    if folder.is_dir() and (adapter := SavedAdapter.find(str(folder))):  # it is trained further
        fields = {name: getattr(adapter.config, name, None) for name in ("r", "target_modules", "target_parameters")}
        return adapter.config.base_model_name_or_path, fields if fields["r"] else lora_fields({})
    return recipe.model, lora_fields({}) if recipe.lora is None and recipe.qlora is not None else recipe.lora


def longest_micro_batch(recipe: Recipe) -> MicroBatch:
    """From the real lengths if the data is on this machine, and otherwise from the recipe's limits."""
    options, rows = recipe.data_options, recipe.training.get("per_device_train_batch_size", 1)
    rows = 1 if recipe.micro_batch_tokens else rows  # samples are then regrouped, and only one alone passes the budget
    if recipe.train_data and all(map(glob.glob, recipe.train_data)) and not options.streaming:
        processor = load_processor(base_and_lora(recipe)[0], trust_remote_code=recipe.trust_remote_code)
        data = prepare_data(recipe.train_data, processor, options)
        assert isinstance(data.dataset, IndexedRows)
        tokens, has_media = (
            sum(sorted(data.dataset.lengths.tolist())[-rows:]),
            data.summary.images + data.summary.videos > 0,
        )
        origin = f"the longest of the data's {data.summary.samples:,} sample(s)"
    elif limit := options.pack or options.max_length:
        tokens, has_media = rows * limit * (2 if options.preference else 1), True
        origin = "the recipe's limit, since the data was not read"
    else:
        raise RecipeError(
            'The data is not on this machine or is streamed, and the recipe has no "max_length" or "pack" under '
            '"data:". Set one of them, or pass --tokens.'
        )
    if (recipe.micro_batch_tokens or 0) > tokens:
        tokens, origin = recipe.micro_batch_tokens or 0, "micro_batch_tokens"
    return MicroBatch(tokens, has_media, origin)


def option_of(recipe: Recipe, job: Job, tokens: int, device_memory: float) -> Option:
    settings = settings_of(recipe)
    if recipe.training.get("activation_checkpointing") is False:
        settings = replace(settings, keep_activations=len(job.shape.layers))
    strategy, packed = recipe.attention.removeprefix("sp_"), bool(recipe.data_options.pack)
    return as_configured(job, settings, strategy, _engine(recipe), tokens, device_memory, packed)


def _engine(recipe: Recipe) -> ZeroOptions:
    if recipe.ep_size > 1:
        return ZeroOptions(3, fsdp=True)
    config = engine_config(recipe.deepspeed)
    offloads = config.get("zero_optimization", {}).get("offload_optimizer", {}).get("device", "none") != "none"
    fp32_sums = config.get("data_types", {}).get("grad_accum_dtype", "fp32") == "fp32"
    return ZeroOptions(zero_stage(config), offload_states=offloads, fp32_sums=fp32_sums)
