"""`sp-train evaluate`: which model answers which rows, from a recipe and the flags."""

import argparse
import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

import sp_train
from sp_train.cli.launch import run_job
from sp_train.cli.recipe import add_recipe_arguments, recipe_from
from sp_train.comm.device import current_device
from sp_train.data import DataOptions, load_processor
from sp_train.data.media.sampling import sampling_keys
from sp_train.evaluation import EvaluationError, Evaluator, read_options
from sp_train.evaluation.run import evaluate
from sp_train.finetune.engine import engine_config, frozen_engine, has_bf16, start_job, zero_stage
from sp_train.finetune.output import read_record, saved_data_options
from sp_train.finetune.recipe import Recipe
from sp_train.models.loading.source import ModelSource
from sp_train.settings import SECTION

logger = logging.getLogger(__name__)

_LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}
_OPTIONS: dict[str, dict[str, Any]] = {
    "measures": {
        **_LIST,
        "metavar": "NAME",
        "help": "any of loss, exact_match, choice, choice_logprob (the default: all four) and FILE.py:FUNCTION",
    },
    "by": {**_LIST, "metavar": "KEY", "help": "keys of the rows to break the results down by, beside the length"},
    "max_new_tokens": {"metavar": "N", "help": "the most tokens in an answer (default: 256)"},
    "generation": {"metavar": "YAML", "type": yaml.safe_load, "help": "arguments of generate (default: greedy)"},
    "seed": {"metavar": "N", "help": "for sampling (default: 0)"},
    "batch_size": {"metavar": "N", "help": "the most rows that a group answers at a time (default: 64)"},
    "batch_tokens": {"metavar": "N", "help": "the most tokens that further rows add to a batch (default: 32768)"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", nargs="?", metavar="RECIPE.yaml", help="a recipe of finetune, which the flags override")
    add("--model", metavar="M", help="a model, an adapter or a checkpoint (default: what the recipe has trained)")
    add("--data", metavar="FILE", **_LIST, help="the rows to answer (default: the recipe's held-out data)")
    add("--output", metavar="DIR", type=Path, help="the folder for the results")
    add("--overwrite", action="store_true", help="discard the results in DIR, and start anew")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="of the weights (default: as in training)")
    group = parser.add_argument_group("evaluation", 'These override the keys of the recipe\'s "evaluation:" section.')
    for name, flag in _OPTIONS.items():
        group.add_argument("--" + name.replace("_", "-"), dest=f"evaluation.{name}", **flag)
    add_recipe_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return run_job("evaluate", partial(evaluate_recipe, args))


def evaluate_recipe(args: argparse.Namespace) -> int:
    recipe, output = _recipe(args)
    flags = {name: value for name in _OPTIONS if (value := vars(args)[f"evaluation.{name}"]) is not None}
    options = read_options(recipe.evaluation | flags)
    config = engine_config("zero3" if recipe.ep_size > 1 else recipe.deepspeed)
    # Answers are short, and a rank's memory should not grow with the video. So each keeps only its share of the keys.
    settings = {"decode_by_rows": False} | config.get(SECTION, {}) | recipe.sp_train
    start_job(replace(recipe, sp_train=settings), config if zero_stage(config) == 3 else None)

    source = ModelSource.read(recipe.model, recipe.trust_remote_code, recipe.config_overrides)
    processor = load_processor(source.processor_name, trust_remote_code=recipe.trust_remote_code)
    evaluator = Evaluator(args.data or recipe.eval_data, processor, _data_options(args, recipe, processor), options)
    source, dtype = source.with_tokens(evaluator.new_token_ids), _dtype(args.dtype, recipe)
    logger.info("Evaluating %s on %s row(s).", recipe.model, f"{len(evaluator.rows):,}")

    asked_to_partition = "recipe.deepspeed" in args or not _fits_whole(source, dtype)
    load = partial(_load, source, recipe.attention, dtype, config if asked_to_partition else {})
    names = [source.base, *([source.adapter.name] if source.adapter else [])]
    model = {"model": names, "weights": [*map(_stamps, names)], "config": asdict(source.changes), "dtype": dtype}
    evaluate(evaluator, load, model, output, args.overwrite)
    return 0


def _recipe(args: argparse.Namespace) -> tuple[Recipe, Path]:
    """The recipe with the model to evaluate, and the folder for the results."""
    model, output = args.model, args.output
    recipe = recipe_from(args.recipe, args, needs=("model",), model=model)
    if model is None and recipe.output != Path():
        if not (read_record(recipe.output) or {}).get("finished"):
            raise EvaluationError(
                f"{recipe.output} holds no trained model yet. Pass --model {recipe.model} for the model that the "
                "recipe starts from, or --model with a checkpoint."
            )
        model, output = str(recipe.output), output or recipe.output / "evaluation"
    if not (args.data or recipe.eval_data):
        raise EvaluationError('No data is given. Pass --data, or set "eval:" under "data:" in a recipe.')
    if output is None:
        raise EvaluationError("No folder for the results is given. Pass --output.")
    return recipe_from(args.recipe, args, needs=("model",), as_trained=True, model=model), output.expanduser()


def _data_options(args: argparse.Namespace, recipe: Recipe, processor: Any) -> DataOptions:
    """Where no recipe, saved run or flag says how to sample a video, the model's processor does, as in serving."""
    options, videos = recipe.data_options, getattr(processor, "video_processor", None)
    if videos is None:
        return options
    if videos.do_sample_frames and not (args.recipe or saved_data_options(Path(recipe.model).expanduser())):
        rate, cap = (key and getattr(videos, key) for key in sampling_keys(videos))
        own: dict[str, Any] = {"fps": rate and float(rate), "max_frames": cap}
        options = replace(options, **{name: value for name, value in own.items() if value and name not in args})
    logger.info("Videos are read at %g frame(s) a second, and at most %d frames.", options.fps, options.max_frames)
    return options


def _dtype(name: str | None, recipe: Recipe) -> torch.dtype:
    if name:
        return getattr(torch, name)
    if recipe.training.get("fp16"):
        return torch.float16
    return torch.bfloat16 if recipe.training.get("bf16", has_bf16(current_device().type)) else torch.float32


def _fits_whole(source: ModelSource, dtype: torch.dtype) -> bool:
    """Whether the weights take at most a third of a device. Under ZeRO-3, every decoded token would gather them."""
    device = current_device()
    if device.type == "cpu":
        return True
    memory = torch.get_device_module(device).get_device_properties(device).total_memory
    return source.skeleton.num_parameters() * dtype.itemsize <= memory / 3


def _load(source: ModelSource, attention: str, dtype: torch.dtype, config: dict[str, Any]) -> nn.Module:
    """Each rank holds all the weights, unless `config` is for ZeRO-3."""
    torch.manual_seed(0)  # for the rows of new tokens, which all ranks must draw alike
    if zero_stage(config) != 3:
        model = source.load(dtype=dtype, attn_implementation=attention, device_map={"": current_device()})
        return sp_train.parallelize(model).eval()

    from transformers.integrations import HfDeepSpeedConfig

    precision = {"bf16": {"enabled": dtype == torch.bfloat16}, "fp16": {"enabled": dtype == torch.float16}}
    zero = {key: value for key, value in config["zero_optimization"].items() if value != "auto"}
    # While this object lives, from_pretrained partitions the weights as it reads them.
    partitioning = HfDeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, **precision})
    model = sp_train.parallelize(source.load(dtype=dtype, attn_implementation=attention))
    return frozen_engine(model, partitioning.config)


def _stamps(name: str) -> dict[str, list[int]]:
    """The size and time of each file of weights, if the model is a folder. Training it anew changes them."""
    files = [file for pattern in ("*.safetensors", "*_model*.bin") for file in Path(name).glob(pattern)]
    return {file.name: [file.stat().st_size, file.stat().st_mtime_ns] for file in sorted(files)}
