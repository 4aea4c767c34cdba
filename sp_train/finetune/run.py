"""One fine-tuning run. Everything that can be refused is refused before the first weight loads."""

import logging
import os
import signal
from contextlib import closing
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers

import sp_train
from sp_train.comm.failures import on_first_rank
from sp_train.comm.groups import current_group
from sp_train.comm.launch import join
from sp_train.data import load_processor, prepare_data
from sp_train.errors import SequenceParallelError
from sp_train.finetune.arguments import training_arguments, with_defaults
from sp_train.finetune.engine import engine_config, start_deepspeed, take_shared_values, zero_stage
from sp_train.finetune.model import load_model, read_model_config
from sp_train.finetune.output import Output, Permission, run_settings
from sp_train.finetune.recipe import Recipe, RecipeError
from sp_train.finetune.resume import MendUniversalLoad, Progress, convert_to_universal
from sp_train.finetune.stopping import StopRequest
from sp_train.finetune.together import require_shared
from sp_train.finetune.trainer import Finetuner, StopCallback, batch_size, epoch_order
from sp_train.settings import parse_settings

logger = logging.getLogger(__name__)


def finetune(recipe: Recipe, permission: Permission = None) -> int:
    """Call it on every rank. Returns the exit code: 0 when the model is saved, 128 + N when signal N stopped it."""
    stop_request = StopRequest()
    config = engine_config(recipe.deepspeed)
    _enable(recipe, config)
    values = with_defaults(recipe, take_shared_values(config, recipe.training, current_group()))

    with closing(Output(recipe.output)) as output:
        settings = run_settings(recipe, values, current_group().count)
        checkpoint = on_first_rank(lambda: _claim(output, recipe, settings, permission))
        require_shared(output.lock_file)
        first_step, convert = (0, False) if checkpoint is None else _adapt_to(checkpoint, values, config)
        args = training_arguments(recipe, values, config)

        model_config = read_model_config(recipe)
        processor = load_processor(recipe.model, trust_remote_code=recipe.trust_remote_code)
        data = prepare_data(recipe.train_data, processor, recipe.data_options)
        held_out = prepare_data(recipe.eval_data, processor, recipe.data_options) if recipe.eval_data else None
        order = epoch_order(data.dataset, args)

        transformers.set_seed(args.seed)  # for LoRA's first weights
        trainer = Finetuner(
            output,
            order,
            StopCallback(stop_request),
            first_step,
            model=load_model(recipe, model_config, args.hf_deepspeed_config.dtype()),
            args=args,
            processing_class=processor,
            data_collator=data.collator,
            train_dataset=data.dataset,
            eval_dataset=held_out and held_out.dataset,
        )
        on_first_rank(lambda: output.begin(settings, clear=permission == "overwrite"))
        if checkpoint is not None and convert:
            original, checkpoint = checkpoint, output.staging / "universal"
            on_first_rank(lambda: convert_to_universal(original, output.staging / "universal"))
            trainer.add_callback(MendUniversalLoad(checkpoint))

        group = current_group()
        logger.info("%d group(s) of %d rank(s), %d sample(s) a step.", group.count, group.size, batch_size(args))
        with stop_request.listening():
            try:
                return _train(trainer, checkpoint)
            except SequenceParallelError as error:  # from here on it may be one group's alone, while others wait
                raise RuntimeError(str(error)) from error


def _enable(recipe: Recipe, config: dict[str, Any]) -> None:
    options = recipe.sp_train | ({} if recipe.size is None else {"size": recipe.size})
    if "ddp_timeout" in recipe.training:
        options.setdefault("timeout", recipe.training["ddp_timeout"])
    settings = parse_settings(config, options)
    # Hiding the GPUs is no way to choose the CPU: the deepspeed launcher shows them again.
    join(settings.timeout, cpu=os.environ.get("DS_ACCELERATOR") == "cpu")
    if dist.get_rank() > 0:  # the same words from every rank would bury them
        logging.getLogger("sp_train").setLevel(logging.WARNING)
        transformers.logging.disable_progress_bar()
    settings.group_size(dist.get_world_size(), "with --size")
    sp_train.enable(config, **options)
    start_deepspeed(settings.timeout)


def _claim(output: Output, recipe: Recipe, settings: dict[str, Any], permission: Permission) -> Path | None:
    """The checkpoint to start from: the folder's own last one, or else the one that the recipe names."""
    named = recipe.training.get("resume_from_checkpoint")
    named = Path(named).expanduser() if named else None
    for source in filter(None, (Path(recipe.model), named)):
        if permission == "overwrite" and output.would_clear(source):
            raise RecipeError(
                f"--overwrite would delete {source}, which this run starts from. Choose another --output."
            )
    own = output.claim(settings, permission)
    if own and named and named.resolve().parent == own.resolve().parent and named.name != own.name:
        raise RecipeError(f"Going on from {named} would overwrite later checkpoints. Choose another --output.")
    return own or named


def _adapt_to(checkpoint: Path, values: dict[str, Any], config: dict[str, Any]) -> tuple[int, bool]:
    """Changes the settings so as to go on from `checkpoint`. Returns its step, and whether it has to be converted."""
    progress = on_first_rank(lambda: Progress.read(checkpoint))
    steps = progress.accumulation_for(values["per_device_train_batch_size"], current_group().count)
    convert = progress.needs_conversion(dist.get_world_size(), zero_stage(config), values.get("load_best_model_at_end"))
    logger.info("Resuming from %s.", checkpoint)
    if steps != values["gradient_accumulation_steps"]:
        logger.info("gradient_accumulation_steps becomes %d, to keep %d samples a step.", steps, progress.batch_size)
    values |= {"gradient_accumulation_steps": steps, "eval_on_start": False}
    config.setdefault("checkpoint", {})["load_universal"] = convert
    return progress.step, convert


def _train(trainer: Finetuner, checkpoint: Path | None) -> int:
    transformers.logging.disable_progress_bar()  # each save would break into ours
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if number := trainer.stop_callback.signal_number:
        name, step = signal.Signals(number).name, trainer.state.global_step
        logger.info("Stopped by %s. Step %d is saved, and the same command goes on from there.", name, step)
        return 128 + number
    trainer.save_final_model()
    logger.info("The model is saved in %s.", trainer.output.path)
    if trainer.args.push_to_hub:
        trainer.push_to_hub()
    return 0
