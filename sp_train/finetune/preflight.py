"""What a step or a save would refuse, found on a model with no weights."""

import logging
import shutil
from pathlib import Path

import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from sp_train.api import parallelize
from sp_train.data import PreparedData
from sp_train.errors import UnsupportedModelError
from sp_train.finetune.model_files import ModelFiles
from sp_train.finetune.optimizer import ADAMW
from sp_train.finetune.recipe import Recipe, RecipeError
from sp_train.models.families.peft_methods import refuse_inexact_methods
from sp_train.models.media.division import DividedMedia
from sp_train.models.sharding import Sharding, sharding_of

logger = logging.getLogger(__name__)


def check_model(recipe: Recipe, skeleton: nn.Module) -> Sharding:
    """Shards the skeleton. For a model of an untested type that runs the check, whose verdict is kept."""
    sharding = sharding_of(parallelize(skeleton))
    assert sharding is not None
    model = sharding.parts.model
    refuse_inexact_methods(model)
    if recipe.data_options.joins_samples and not sharding.adapter.packing:
        raise UnsupportedModelError(
            f"{type(model).__name__} does not give packed documents what each would get alone. Leave out --pack, "
            "--group-by-prefix and --branch-turns. --micro-batch-tokens fills a micro-batch without them."
        )
    if recipe.dpo and getattr(model.config.get_text_config(), "output_router_logits", False):
        raise RecipeError("DPO adds no loss of the router's. Pass --config-overrides '{output_router_logits: false}'.")
    return sharding


def check_data(data: PreparedData, sharding: Sharding) -> None:
    model, summary = sharding.parts.model, data.summary
    media = {"pixel_values": (summary.images, "image"), "pixel_values_videos": (summary.videos, "video")}
    for name, (count, kind) in media.items():
        if count and {name, "pixel_values"} & set(sharding.adapter.refused_inputs):
            raise UnsupportedModelError(
                f"The data has {count:,} {kind}(s), and {type(model).__name__} has not been shown to be exact with "
                f'those. Train it on text, or say how to shard it with register_adapter("{model.config.model_type}").'
            )

    towers = sharding.adapter.media
    has_media, size = summary.images or summary.videos or summary.audios, sharding.group.size
    if has_media and size > 1 and not (isinstance(towers, DividedMedia) and towers.divides_tower):
        logger.info(
            "This model's tower is not divided: each of a group's %d ranks decodes and encodes all media.", size
        )
    refused = any(name.endswith(("input_features", "input_values")) for name in sharding.adapter.refused_inputs)
    if summary.audios and (refused or not getattr(model.config, "audio_config", None)):
        cause = "has not been shown to be exact with audio" if refused else "has no tower for audio"
        raise UnsupportedModelError(
            f"The data has {summary.audios:,} audio clip(s), and this {type(model).__name__} {cause}. "
            "Leave out the audio and --use-audio-in-video, or train another model."
        )

    text = model.config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    if positions is None or summary.longest <= positions:
        return
    fact = f"The longest sample has {summary.longest:,} tokens, and the model has {positions:,} positions"
    tables = [module for module in sharding.parts.decoder.children() if isinstance(module, nn.Embedding)]
    if any(table is not model.get_input_embeddings() for table in tables) and not hasattr(text, "rope_parameters"):
        raise RecipeError(f"{fact}, in a table that has no more. Pass --max-length {positions}.")
    if dist.get_rank() == 0:
        logger.warning(
            "%s. To extend it, set rope_parameters and max_position_embeddings with --config-overrides. To stay inside "
            "them, pass --max-length.%s",
            fact,
            " Its images and videos may take fewer positions than tokens." if sharding.adapter.positions else "",
        )


def check_saving(files: ModelFiles, staging: Path) -> None:
    """Writes all of the model's files but its weights, so that no run trains and then finds that it cannot save."""
    staging.mkdir(exist_ok=True)
    try:
        files.write(files.source.skeleton, staging / "trial", weights={})
    except Exception as error:  # each part of a model validates itself, with errors of its own
        raise RecipeError(f"{files.source.base} could not be saved after training: {error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def check_disk(skeleton: nn.Module, args: TrainingArguments, optimizer: str) -> None:
    """Refuses a disk with no room for the least that a new run writes: its final model, and one checkpoint."""
    trained = sum(weight.numel() for weight in skeleton.parameters() if weight.requires_grad)
    saved = (
        sum(weight.numel() for weight in skeleton.parameters()) if isinstance(skeleton, PreTrainedModel) else trained
    )
    needed = saved * (2 if args.bf16 or args.fp16 else 4)
    if args.save_strategy != "no":
        state = 12 if optimizer in ADAMW else 4  # the weights in fp32, and Adam's two moments
        needed += needed + (0 if args.save_only_model else state * trained)
    disk = shutil.disk_usage(args.output_dir)
    if disk.total and disk.free < needed:  # some network file systems report no size
        raise RecipeError(
            f"{args.output_dir} has {disk.free / 2**30:.1f} GiB free, and this run needs at least "
            f"{needed / 2**30:.1f} GiB there. Make room, or choose another --output."
        )
