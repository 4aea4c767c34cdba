"""Makes one Trainer see each group as one device. Trainers of other models are left alone."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig
from transformers.trainer_pt_utils import LabelSmoother

from sp_train.api import parallelize
from sp_train.batch.unpadded import unpad
from sp_train.comm.broadcast import HostBroadcast
from sp_train.comm.groups import Group, current_group
from sp_train.compat.patching import patch, shadowed
from sp_train.errors import SequenceParallelError
from sp_train.kernels.fused import set_compile
from sp_train.models.parts import find_sharded
from sp_train.models.sharding import Sharding, keeping_logits, predicts_tokens, sharding_of
from sp_train.settings import SECTION, read_config
from sp_train.trainers import accelerate, precision, training_args
from sp_train.trainers.accelerate import GroupAccelerator, counting_groups
from sp_train.trainers.deepspeed import (
    ACCUMULATION,
    MICRO,
    TOTAL,
    check_batch_size,
    check_engine_config,
    refuse_other_parallelism,
)
from sp_train.trainers.loader import SharedLoader
from sp_train.trainers.pixels import splitter_for
from sp_train.trainers.reading import with_pixels
from sp_train.trainers.training_args import group_size, set_group_size, with_group_size


def install() -> None:
    accelerate.install()
    precision.install()
    training_args.install()
    patch(Trainer, "__init__", _trainer_init)
    patch(Trainer, "compute_loss", _compute_loss)
    patch(HfTrainerDeepSpeedConfig, "trainer_config_process", _trainer_config_process)


def _trainer_init(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    if find_sharded(trainer.model):
        make_group_aware(trainer)
    elif group_size(trainer.args) > 1:  # they are also another Trainer's, which counts groups
        trainer.args = copy.copy(trainer.args)
        set_group_size(trainer.args, 1)


def _compute_loss(
    original: Callable[..., Any], trainer: Any, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """The Trainer would smooth the labels on whole logits. The model's own loss does it by tiles."""
    smooths = type(trainer.label_smoother) is LabelSmoother and not trainer.compute_loss_func and "labels" in inputs
    if not (smooths and isinstance(trainer, GroupTrainer) and predicts_tokens(trainer.sp_sharding.parts.model)):
        return original(trainer, model, inputs, *args, **kwargs)
    inputs = {**inputs, "label_smoothing": trainer.label_smoother.epsilon}
    if getattr(trainer.sp_sharding.parts.decoder.config, "output_router_logits", False):
        inputs["output_router_logits"] = False  # the Trainer's smoothed loss has no term for the router
    with shadowed(trainer, "label_smoother", None):
        return original(trainer, model, inputs, *args, **kwargs)


def _trainer_config_process(
    original: Callable[..., None], hf_config: Any, args: Any, *rest: Any, **kwargs: Any
) -> None:
    """Runs as TrainingArguments is made: before the weights load, and before ZeRO-3's loader reads the batch size."""
    total = vars(hf_config).setdefault("sp_written", dict(hf_config.config)).get(TOTAL)
    ranks = args.world_size * group_size(args)
    plain = ranks * args.per_device_train_batch_size * args.gradient_accumulation_steps
    # The model is not known yet. A size that suits a plain run may be meant for one, unless the JSON says otherwise.
    if isinstance(total, int) and (total != plain or SECTION in hf_config.config):
        take_over_batch_size(hf_config, total, args, current_group())
    with with_group_size(args, 1):
        original(hf_config, args, *rest, **kwargs)


def make_group_aware(trainer: Any) -> None:
    """Called on a Trainer that has just been made, for a model with an `sp_` attention name."""
    parallelize(trainer.model)
    sharding = sharding_of(trainer.model)
    assert sharding is not None
    _check_arguments(trainer, sharding.group)
    if trainer.is_deepspeed_enabled:
        plugin = trainer.accelerator.state.deepspeed_plugin
        # The Trainer has filled in "auto" by now, for a plain run.
        written = read_config(trainer.args.deepspeed) if trainer.args.deepspeed else plugin.hf_ds_config.sp_written
        take_over_batch_size(plugin.hf_ds_config, written.get(TOTAL), trainer.args, sharding.group)
        check_engine_config(plugin.deepspeed_config, sharding.group)
        if plugin.zero_stage == 3:
            _save_with_usual_names(sharding.parts.model)

    if trainer.is_fsdp_enabled:
        _reduce_in_fp32(trainer.accelerator.state.fsdp_plugin)
    if trainer.args.use_liger_kernel:  # its per-token kernels stay, and the loss is ours
        trainer.args.liger_kernel_config = {
            **(trainer.args.liger_kernel_config or {}),
            "fused_linear_cross_entropy": False,
        }
    if trainer.args.torch_compile:  # `GroupAccelerator` leaves the model as a whole uncompiled
        set_compile(True, timed=not sharding.settings.deterministic)

    set_group_size(trainer.args, sharding.group.size)
    mix_in(trainer, GroupTrainer)
    mix_in(trainer.accelerator, GroupAccelerator)
    trainer.accelerator.sp_broadcast = HostBroadcast(sharding.group, sharding.settings.timeout)
    trainer.accelerator.sp_host_keys = sharding.host_keys
    trainer.accelerator.sp_splitter = lambda: splitter_for(
        trainer, trainer.sp_sharding, trainer.accelerator.sp_broadcast
    )
    trainer.accelerator.sp_before_loading = lambda: trainer.sp_shard_models()


def _save_with_usual_names(model: nn.Module) -> None:
    """ZeRO-3's loader notes every renaming that it knows, used or not, and saving would undo them all.

    Gemma3's weights would be saved as "language_model.model.model...". With none noted, they get the usual names.
    """
    # A stand-in that has nothing but this name, so the call fails if transformers has begun to look for another.
    revert_weight_conversion(SimpleNamespace(_weight_conversions=[]), {})
    vars(model)["_weight_conversions"] = None


def _reduce_in_fp32(plugin: Any) -> None:
    """Accelerate would sum the gradients in bf16, and the Trainer has no argument for that."""
    if plugin.mixed_precision_policy is not None:
        plugin.mixed_precision_policy = dataclasses.replace(plugin.mixed_precision_policy, reduce_dtype=torch.float32)


def take_over_batch_size(hf_config: Any, total: Any, args: Any, group: Group) -> None:
    """Checks the user's `train_batch_size`, and then takes it out: the engine works out its own from the factors."""
    check_batch_size(total, args.per_device_train_batch_size, args.gradient_accumulation_steps, group)
    hf_config.config.pop(TOTAL, None)
    hf_config.config.setdefault(MICRO, args.per_device_train_batch_size)
    hf_config.config.setdefault(ACCUMULATION, args.gradient_accumulation_steps)
    hf_config.mismatches[:] = [line for line in hf_config.mismatches if f"ds {TOTAL}=" not in line]


def _check_arguments(trainer: Any, group: Group) -> None:
    args, parallelism = trainer.args, trainer.accelerator.parallelism_config
    if (seen := trainer.accelerator.num_processes) != dist.get_world_size():
        raise SequenceParallelError(
            f"The Trainer sees {seen} process(es), but the job has {dist.get_world_size()}. On a machine "
            "without an accelerator, pass TrainingArguments(use_cpu=True)."
        )
    if args.n_gpu > 1:
        raise SequenceParallelError(
            "One process sees several GPUs. Start one rank for each, with deepspeed or torchrun."
        )
    if parallelism is not None:
        names = ("sp_size", "cp_size", "tp_size")
        refuse_other_parallelism({f"parallelism_config.{name}": getattr(parallelism, name) for name in names})
    if args.neftune_noise_alpha is not None:
        raise SequenceParallelError("neftune_noise_alpha scales its noise by a rank's length, not the row's. Unset it.")
    if group.size > 1 and args.train_sampling_strategy == "batch_rebalance":
        raise SequenceParallelError(
            'train_sampling_strategy="batch_rebalance" gives samples to ranks, not groups. Use "group_by_length".'
        )


def mix_in(instance: Any, mixin: type) -> None:
    """Puts the mixin before the instance's class, and so also before a subclass's own overrides.

    The mixin's own methods begin with `sp_`. Any other overrides one of the library's, which must still exist.
    """
    own = type(instance)
    overrides = [name for name, value in vars(mixin).items() if inspect.isfunction(value) and name[:3] != "sp_"]
    if gone := [name for name in overrides if not hasattr(own, name)]:
        raise SequenceParallelError(
            f"sp_train overrides {own.__name__}.{gone[0]}, which this release of the library does not have. Install "
            "the release that `sp-train doctor` names as tested, or upgrade sp_train."
        )
    instance.__class__ = type(own.__name__, (mixin, own), {"__module__": own.__module__})


class GroupTrainer(Trainer):
    @property
    def sp_sharding(self) -> Sharding:
        sharding = sharding_of(self.model)
        assert sharding is not None
        return sharding

    def sp_shard_models(self) -> list[nn.Module]:
        """Parallelizes and returns the models with an `sp_` name that it holds, such as references and teachers.

        It is called when a data loader is prepared, by which time they exist but are unused.
        """
        held: list[Any] = []
        for value in vars(self).values():
            if isinstance(value, dict):
                held += value.values()
            elif isinstance(value, list | tuple):
                held += value
            else:
                held.append(value)
        return [parallelize(model) for model in held if isinstance(model, nn.Module) and find_sharded(model)]

    @contextmanager
    def sp_counting_groups(self) -> Iterator[None]:
        group = self.sp_sharding.group
        with counting_groups(group), with_group_size(self.args, group.size):
            yield

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self.sp_counting_groups():
            return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self.sp_counting_groups():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self.sp_counting_groups():
            return super().predict(*args, **kwargs)

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = super().call_model_init(*args, **kwargs)
        parallelize(model)
        return model

    def floating_point_ops(self, inputs: Any) -> float:
        return super().floating_point_ops(inputs) / self.sp_sharding.group.size  # it is summed over the ranks

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        # The skipping loader's set_epoch does not reach a sharded sampler, which would repeat the first epoch's order.
        if hasattr(dataloader, "set_epoch"):
            dataloader.set_epoch(int(self.state.epoch))
        resumed = super().get_resumed_dataloader(dataloader, num_batches)
        return SharedLoader.install(resumed, dataloader.sharing) if hasattr(dataloader, "sharing") else resumed

    def prediction_step(self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kw: Any) -> Any:
        if prediction_loss_only:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kw)
        with keeping_logits(self.sp_sharding):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kw)

    def _wrap_model(self, model: nn.Module, training: bool = True, *args: Any, **kwargs: Any) -> nn.Module:
        """An evaluation before training leaves the model marked as prepared, and so it would be trained without DDP."""
        engine = self.is_deepspeed_enabled or self.is_fsdp_enabled
        if training and not engine and not any(isinstance(part, DistributedDataParallel) for part in model.modules()):
            model = self.model
            model.__dict__.pop("_is_accelerate_prepared", None)
        return super()._wrap_model(model, training, *args, **kwargs)

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Leaves pixels on the host, where the model picks out this rank's."""
        inputs = with_pixels(inputs, stand_ins=True)
        keys = self.sp_sharding.host_keys if isinstance(inputs, Mapping) else ()  # TRL's prompts come as a list
        pixels = {key: inputs[key] for key in keys if key in inputs}
        if not pixels:
            return super()._prepare_inputs(inputs)
        return {**super()._prepare_inputs({key: inputs[key] for key in inputs if key not in pixels}), **pixels}

    def _prepare_input(self, data: Any) -> Any:
        prepared = super()._prepare_input(data)
        if isinstance(data, Mapping):
            kept = precision.placing_inputs(self.model, data)
            prepared.update({name: value.to(self.args.device) for name, value in kept.items()})
        return prepared

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Does not count the labels that the model will ignore."""
        if self.sp_sharding.parts.model.can_generate() and not self.compute_loss_func:
            batch_samples = [
                {**batch, "shift_labels": unpad(batch).targets(batch)} if "labels" in batch else batch
                for batch in batch_samples
            ]
        return super()._get_num_items_in_batch(batch_samples, device)
