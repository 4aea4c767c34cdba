"""One fine-tuning run, from top to bottom. Everything that can be refused is refused before the first weight loads."""

import logging
from contextlib import closing
from dataclasses import replace
from functools import partial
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
from sp_train.evaluation import Evaluator
from sp_train.evaluation.evaluator import SPLITS
from sp_train.finetune.arguments import training_arguments, with_defaults
from sp_train.finetune.best import KeepBest, check_metric, further_measures
from sp_train.finetune.checksums import fingerprint
from sp_train.finetune.engine import engine_config, frozen_engine, start_job, take_shared_values, zero_stage
from sp_train.finetune.experts import check_division, check_new_tokens
from sp_train.finetune.fsdp import FsdpFinetuner
from sp_train.finetune.identity import MODEL_CONTENTS, SHARES_PREFIXES, run_settings
from sp_train.finetune.loader import Loader
from sp_train.finetune.meters import DivergedError, FlopCounter
from sp_train.finetune.model import adapter_config, load_model, starts_as_its_base, trainable_skeleton, trains_adapter
from sp_train.finetune.model_files import ModelFiles, serve_script
from sp_train.finetune.objectives import DirectPreference, Objective, Supervised, switch_off_dropout
from sp_train.finetune.optimizer import choose_optimizer
from sp_train.finetune.output import Output, Permission
from sp_train.finetune.preflight import check_data, check_disk, check_model, check_saving
from sp_train.finetune.recipe import Recipe
from sp_train.finetune.regrouping import Regrouping
from sp_train.finetune.resume import CheckpointInfo, Start, find_start
from sp_train.finetune.samples import batch_size, data_seed, eval_order, train_order
from sp_train.finetune.saving import Saver
from sp_train.finetune.stopping import Stopped, StopRequest
from sp_train.finetune.trainer import Finetuner
from sp_train.finetune.weight_files import source_files
from sp_train.hangs.watchdog import HangError
from sp_train.models.loading.source import ModelSource
from sp_train.models.sharding import Sharding, sharding_of
from sp_train.models.step.prefixes import why_not_shared
from sp_train.planning.shape import shape_of

logger = logging.getLogger(__name__)


def finetune(recipe: Recipe, permission: Permission = None) -> int:
    """Call it on every rank. Returns the exit code: 0 when the model is saved, 128 + N when signal N stopped it."""
    # 1. Join the other ranks. DeepSpeed is the engine, unless the experts are divided: FSDP2 needs no config.
    stop_request = StopRequest()
    config = engine_config(recipe.deepspeed) if recipe.ep_size == 1 else None
    start_job(recipe, config)
    group = current_group()

    # 2. Check the settings, on a model with no weights. ZeRO-3 would partition that once the arguments exist.
    source = ModelSource.read(recipe.model, recipe.trust_remote_code, recipe.config_overrides)
    training = take_shared_values(config, recipe.training, group) if config else recipe.training
    can_checkpoint = source.skeleton.supports_gradient_checkpointing
    training = with_defaults(recipe, training, trains_adapter(recipe, source), can_checkpoint)
    optimizer = choose_optimizer(recipe, training, config)
    measures = further_measures(recipe)
    check_metric(recipe, training, measures)
    skeleton, flops = trainable_skeleton(recipe, source), _flop_counter(recipe, source)
    if recipe.ep_size > 1:
        check_division(recipe, source, skeleton, flops.shape, training)
    sharding = check_model(recipe, skeleton)

    with closing(Output(recipe.output)) as output:
        # 3. Take the output folder, and find the checkpoint to go on from.
        settings = run_settings(recipe, training, group.count)
        start = find_start(recipe, output, settings, permission, training, config)
        args = training_arguments(recipe, training, config)

        # 4. Read and check the data. Only now is it known whether the files are those that the checkpoint saw.
        processor = load_processor(source.processor_name, trust_remote_code=recipe.trust_remote_code)
        settings[SHARES_PREFIXES] = on_first_rank(lambda: _shares_prefixes(recipe, sharding, start))
        data, held_out = _read_data(recipe, processor, args, settings[SHARES_PREFIXES])
        for each in filter(None, (data, held_out)):
            check_data(each, sharding)
        evaluator = Evaluator(recipe.eval_data, processor, recipe.data_options, measures) if measures else None
        order = train_order(data.dataset, args, _regrouping(recipe, data, flops))
        settings |= data.fingerprints | {MODEL_CONTENTS: fingerprint(source_files(source))}
        on_first_rank(lambda: start.check_contents(output, settings, permission))
        if permission != "resume":
            on_first_rank(lambda: start.check_samples(recipe, data.dataset, args))

        # 5. Decide what is saved, and try that out.
        source = source.with_tokens(data.new_token_ids)
        adapter = start.adapter_config() or adapter_config(recipe, source, data.new_token_ids)
        if recipe.ep_size > 1:
            check_new_tokens(source, adapter)
        files = _model_files(recipe, source, processor, data)
        on_first_rank(lambda: check_saving(files, output.staging))
        if not start.checkpoint and permission != "overwrite":  # those make room as they go
            on_first_rank(lambda: check_disk(skeleton, args, optimizer))
        stage = zero_stage(config) if config else None
        layout = CheckpointInfo(start.step, batch_size(args), dist.get_world_size(), stage, optimizer)

        # 6. Load the weights.
        model, objective = _load(recipe, source, args, adapter)
        trainer = (Finetuner if config else FsdpFinetuner)(
            recipe,
            objective,
            Loader(data, order, model, args),
            Loader(held_out, eval_order(held_out.dataset, args), model, args) if held_out else None,
            flops,
            Saver(output, files, layout, recipe.save_minutes),
            stop_request,
            evaluator,
            model=model,
            args=args,
            processing_class=files.processor,
            callbacks=[KeepBest(recipe.early_stopping)],
        )

        # 7. Only now is anything in the folder changed. Train, and save.
        on_first_rank(lambda: output.begin(settings, permission == "overwrite", start.damaged))
        checkpoint = start.prepare(trainer, output.staging)
        logger.info("%d group(s) of %d rank(s), %d sample(s) a step.", group.count, group.size, batch_size(args))
        with stop_request.listening():
            try:
                return _train(trainer, checkpoint)
            except (DivergedError, HangError):
                raise
            except SequenceParallelError as error:  # from here on it may be one group's alone, while others wait
                raise RuntimeError(str(error)) from error


def _flop_counter(recipe: Recipe, source: ModelSource) -> FlopCounter:
    tokens = [getattr(source.config, name, None) for name in ("image_token_id", "video_token_id")]
    is_full = not trains_adapter(recipe, source)
    return FlopCounter(
        shape_of(source.config, recipe.trust_remote_code),
        media_token_ids=list({token for token in tokens if token is not None}),
        trains_weights=is_full and "language_model" not in recipe.freeze,
        trains_tower=(is_full or "tower" in recipe.learning_rates) and not recipe.freezes_tower,
    )


def _shares_prefixes(recipe: Recipe, sharding: Sharding, start: Start) -> bool:
    """Whether --group-by-prefix pays. Older runs grouped their rows in any case."""
    if not recipe.data_options.group_by_prefix:
        return True
    if start.settings:
        return start.settings.get(SHARES_PREFIXES, True)
    sharding.parts.model.train()
    if reason := why_not_shared(sharding):
        logger.info("Samples cannot share a prefix: %s.", reason)
    return reason is None


def _read_data(
    recipe: Recipe, processor: Any, args: TrainingArguments, shares_prefixes: bool
) -> tuple[PreparedData, PreparedData | None]:
    read = partial(prepare_data, processor=processor, shares_prefixes=shares_prefixes)
    data = read(recipe.train_data, options=recipe.data_options, seed=data_seed(args))
    if not recipe.eval_data:
        return data, None
    # With a length, the last round can be filled up. A stream's would repeat samples.
    options = replace(recipe.data_options.for_evaluation(), streaming=False)
    return data, read(recipe.eval_data, options=options, splits=SPLITS)


def _regrouping(recipe: Recipe, data: PreparedData, flops: FlopCounter) -> Regrouping | None:
    if recipe.micro_batch_tokens is None:
        return None
    dataset: Any = data.dataset  # no stream: see `with_defaults`
    return Regrouping(dataset.lengths, recipe.micro_batch_tokens, current_group().count, flops.of_sample)


def _model_files(recipe: Recipe, source: ModelSource, processor: Any, data: PreparedData) -> ModelFiles:
    options = recipe.data_options
    script = serve_script(source.config, options, data.summary.longest, has_videos=data.summary.videos > 0)
    return ModelFiles(source, served_processor(processor, options), data.end_token_ids, script)


def _load(recipe: Recipe, source: ModelSource, args: TrainingArguments, adapter: Any) -> tuple[nn.Module, Objective]:
    dtype = args.hf_deepspeed_config.dtype() if args.deepspeed else torch.bfloat16 if args.bf16 else torch.float32

    def load() -> nn.Module:
        transformers.set_seed(args.seed)  # for LoRA's first weights, and the rows of new tokens
        model = load_model(recipe, source, adapter, dtype)
        if recipe.dpo:
            switch_off_dropout(model)
        sharding = sharding_of(sp_train.parallelize(model))
        assert sharding is not None
        sharding.per_sample = True  # or the update would depend on which samples share a micro-batch
        return model

    if not recipe.dpo:
        return load(), Supervised(args.label_smoothing_factor)
    reference = None
    if not starts_as_its_base(recipe, source):
        reference = load().eval()
        if args.deepspeed:
            reference = frozen_engine(reference, args.hf_deepspeed_config.config)
    return load(), DirectPreference(recipe.dpo["beta"], reference)


def _train(trainer: Finetuner, checkpoint: Path | None) -> int:
    transformers.logging.disable_progress_bar()  # each save would break into ours
    saver = trainer.saver
    try:
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    except Stopped as stop:
        saver.save_last_whole_step(trainer)
        step = trainer.state.global_step
        saved = f"Step {step} is saved, and the same command goes on from there" if step else "No step had finished"
        logger.info("Stopped by %s. %s.", stop.signal.name, saved)
        return 128 + stop.signal
    trainer.skipped.check_run(trainer.skipped_steps, trainer.state.global_step)
    saver.save_final_model(trainer)
    logger.info("The model is saved in %s.", saver.output.path)
    if saver.files.source.changes and hasattr(trainer.model, "peft_config"):
        logger.info("This adapter needs a changed base model, which peft alone does not give. Use `sp-train merge`.")
    if trainer.args.push_to_hub:
        trainer.upload()
    return 0
