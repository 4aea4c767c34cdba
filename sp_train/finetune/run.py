"""One fine-tuning run. Everything that can be refused is refused before the first weight loads."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers import TrainingArguments

import sp_train
from sp_train.comm.failures import on_first_rank
from sp_train.comm.groups import current_group
from sp_train.data import PreparedData, load_processor, prepare_data
from sp_train.data.media.served import served_processor
from sp_train.errors import SequenceParallelError
from sp_train.finetune.arguments import training_arguments, with_defaults
from sp_train.finetune.checksums import last_sound
from sp_train.finetune.engine import engine_config, frozen_engine, start_job, take_shared_values, zero_stage
from sp_train.finetune.experts import check_division, check_new_tokens
from sp_train.finetune.identity import CONTENTS, run_settings
from sp_train.finetune.meters import DivergedError, FlopCounter
from sp_train.finetune.model import adapter_config, load_model, starts_as_its_base, trainable_skeleton, trains_adapter
from sp_train.finetune.objectives import DirectPreference, Objective, Supervised, switch_off_dropout
from sp_train.finetune.output import Output, Permission
from sp_train.finetune.preflight import check_data, check_model
from sp_train.finetune.recipe import Recipe, RecipeError
from sp_train.finetune.regrouping import Regrouping
from sp_train.finetune.resume import CheckpointInfo, MendUniversalLoad, convert_to_universal
from sp_train.finetune.samples import batch_size, data_seed, train_order
from sp_train.finetune.stopping import Stopped, StopRequest
from sp_train.finetune.together import require_shared
from sp_train.finetune.trainer import Finetuner, FsdpFinetuner
from sp_train.hangs.watchdog import HangError
from sp_train.models.loading.adapter import SavedAdapter
from sp_train.models.loading.source import ModelSource
from sp_train.planning.shape import shape_of
from sp_train.trainers.divided import DividedCollator

logger = logging.getLogger(__name__)


def finetune(recipe: Recipe, permission: Permission = None) -> int:
    """Call it on every rank. Returns the exit code: 0 when the model is saved, 128 + N when signal N stopped it."""
    stop_request = StopRequest()
    config = engine_config(recipe.deepspeed) if recipe.ep_size == 1 else None  # divided experts train under FSDP
    start_job(recipe, config)
    group = current_group()
    source = ModelSource.read(recipe.model, recipe.trust_remote_code, recipe.config_overrides)
    training = take_shared_values(config, recipe.training, group) if config else recipe.training
    values = with_defaults(recipe, training, trains_adapter(recipe, source))
    # These build models with no weights, which ZeRO-3 would try to partition once the arguments exist.
    sharding = check_model(recipe, trainable_skeleton(recipe, source))
    flops = _flop_counter(recipe, source)
    check_division(recipe, source, flops.shape, values)

    with closing(Output(recipe.output)) as output:
        settings = run_settings(recipe, values, group.count)
        candidates = on_first_rank(lambda: _claim(output, recipe, settings, permission))
        require_shared(output.lock_file)
        checkpoint = last_sound(candidates) if candidates else None
        damaged = candidates[candidates.index(checkpoint) + 1 :] if checkpoint else []
        first_step, convert = _adapt_to(checkpoint, values, config) if checkpoint else (0, False)
        args = training_arguments(recipe, values, config)

        processor = load_processor(source.processor_name, trust_remote_code=recipe.trust_remote_code)
        data, held_out = _read_data(recipe, processor, args)
        for each in filter(None, (data, held_out)):
            check_data(each, sharding)
        settings[CONTENTS] = data.fingerprint
        on_first_rank(lambda: output.judge(settings, permission))
        order = train_order(data.dataset, args, _regrouping(recipe, data, flops))
        source = source.with_tokens(data.new_token_ids)
        check_new_tokens(recipe, source)
        served = served_processor(processor, recipe.data_options)

        earlier = SavedAdapter.find(str(checkpoint)) if checkpoint else None  # it keeps its targets
        adapter = earlier.config if earlier else adapter_config(recipe, source, data.new_token_ids)
        model, objective = _load(recipe, source, args, adapter)
        trainer = (Finetuner if config else FsdpFinetuner)(
            objective,
            order,
            flops,
            stop_request,
            recipe.save_minutes,
            output=output,
            first_step=first_step,
            base_changes=source.changes if trains_adapter(recipe, source) else None,
            model=model,
            args=args,
            processing_class=served,
            data_collator=DividedCollator(data.collator, args.dataloader_num_workers),
            train_dataset=data.dataset,
            eval_dataset=held_out and held_out.dataset,
        )
        on_first_rank(lambda: output.begin(settings, permission == "overwrite", damaged))
        if checkpoint is not None and convert:
            original, checkpoint = checkpoint, output.staging / "universal"
            on_first_rank(lambda: convert_to_universal(original, output.staging / "universal"))
            trainer.add_callback(MendUniversalLoad(checkpoint))

        logger.info("%d group(s) of %d rank(s), %d sample(s) a step.", group.count, group.size, batch_size(args))
        with stop_request.listening():
            try:
                return _train(trainer, checkpoint)
            except (DivergedError, HangError):
                raise
            except SequenceParallelError as error:  # from here on it may be one group's alone, while others wait
                raise RuntimeError(str(error)) from error


def _claim(output: Output, recipe: Recipe, settings: dict[str, Any], permission: Permission) -> list[Path]:
    """The checkpoints to start from, oldest first: the folder's own, or else the one that the recipe names."""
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
    if own:
        return output.checkpoints()
    return [named] if named else []


def _adapt_to(checkpoint: Path, values: dict[str, Any], config: dict[str, Any] | None) -> tuple[int, bool]:
    """Changes the settings so as to go on from `checkpoint`. Returns its step, and whether it has to be converted."""
    saved = on_first_rank(lambda: CheckpointInfo.read(checkpoint))
    steps = saved.accumulation_for(values["per_device_train_batch_size"], current_group().count)
    stage = zero_stage(config) if config else None
    convert = saved.needs_conversion(dist.get_world_size(), stage, values.get("load_best_model_at_end"))
    logger.info("Resuming from %s.", checkpoint)
    if steps != values["gradient_accumulation_steps"]:
        logger.info("gradient_accumulation_steps becomes %d, to keep %d samples a step.", steps, saved.batch_size)
    values |= {"gradient_accumulation_steps": steps, "eval_on_start": False}
    if config:
        config.setdefault("checkpoint", {})["load_universal"] = convert
    return saved.step, convert


def _flop_counter(recipe: Recipe, source: ModelSource) -> FlopCounter:
    tokens = [getattr(source.config, name, None) for name in ("image_token_id", "video_token_id")]
    trains_weights = not trains_adapter(recipe, source)
    return FlopCounter(
        shape_of(source.config, recipe.trust_remote_code),
        media_token_ids=list({token for token in tokens if token is not None}),
        trains_weights=trains_weights,
        trains_tower=trains_weights and not recipe.freezes_tower,
    )


def _read_data(recipe: Recipe, processor: Any, args: TrainingArguments) -> tuple[PreparedData, PreparedData | None]:
    data = prepare_data(recipe.train_data, processor, recipe.data_options, seed=data_seed(args))
    if not recipe.eval_data:
        return data, None
    # With a length, the last round can be filled up. A stream's would repeat samples.
    options = replace(recipe.data_options.for_evaluation(), streaming=False)
    return data, prepare_data(recipe.eval_data, processor, options)


def _regrouping(recipe: Recipe, data: PreparedData, flops: FlopCounter) -> Regrouping | None:
    if recipe.micro_batch_tokens is None:
        return None
    dataset: Any = data.dataset  # no stream: see `with_defaults`
    return Regrouping(dataset.lengths, recipe.micro_batch_tokens, current_group().count, flops.of_sample)


def _load(recipe: Recipe, source: ModelSource, args: TrainingArguments, adapter: Any) -> tuple[nn.Module, Objective]:
    dtype = args.hf_deepspeed_config.dtype() if args.deepspeed else torch.bfloat16 if args.bf16 else torch.float32

    def load() -> nn.Module:
        transformers.set_seed(args.seed)  # for LoRA's first weights, and the rows of new tokens
        model = load_model(recipe, source, adapter, dtype)
        if recipe.dpo:
            switch_off_dropout(model)
        return model

    if not recipe.dpo:
        return load(), Supervised(args.label_smoothing_factor)
    reference = None
    if not starts_as_its_base(recipe, source):
        reference = sp_train.parallelize(load()).eval()
        if args.deepspeed:
            reference = frozen_engine(reference, args.hf_deepspeed_config.config)
    return load(), DirectPreference(recipe.dpo["beta"], reference)


def _train(trainer: Finetuner, checkpoint: Path | None) -> int:
    transformers.logging.disable_progress_bar()  # each save would break into ours
    try:
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    except Stopped as stop:
        trainer.save_last_whole_step()
        step = trainer.state.global_step
        saved = f"Step {step} is saved, and the same command goes on from there" if step else "No step had finished"
        logger.info("Stopped by %s. %s.", stop.signal.name, saved)
        return 128 + stop.signal
    trainer.skipped.check_run(trainer.skipped_steps, trainer.state.global_step)
    trainer.save_final_model()
    logger.info("The model is saved in %s.", trainer.output.path)
    if trainer.base_changes:
        logger.info("This adapter needs a changed base model, which peft alone does not give. Use `sp-train merge`.")
    if trainer.args.push_to_hub:
        trainer.push_to_hub()
    return 0
